"""The pipeline that pytest, the SDK and the CLI share. Import from the modules."""
