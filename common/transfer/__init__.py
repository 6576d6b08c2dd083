"""Links between stages, and between the router and pipelines."""
