"""Plain torch kernels: the definition that the other sets are tested against."""
