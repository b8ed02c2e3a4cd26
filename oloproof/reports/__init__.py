"""One result to terminal text, JSON, Markdown or HTML. Import from the modules."""
