"""What people's labels show of a judge. Nothing here reads a file or calls a model."""
