"""The fronts, and the placement of requests on pipelines."""
