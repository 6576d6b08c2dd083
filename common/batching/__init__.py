"""A step's works as the tensors that kernels read, for the model and its drafters alike."""
