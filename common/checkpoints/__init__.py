"""How a model's files are found, checked and read."""
