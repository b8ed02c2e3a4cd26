"""Runs, bundles, labels and validations on disk. Import from the modules."""
