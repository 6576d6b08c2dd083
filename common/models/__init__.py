"""What a model is: its sizes, its layers and the weights that they name. Nothing here reads a file."""
