"""The policy file, and the way from results to metrics to decisions. Import from the modules."""
