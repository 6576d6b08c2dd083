"""The load generator behind `baton bench`."""
