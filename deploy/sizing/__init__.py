"""Predicts a cluster's latency, by running the real dispatcher and schedulers against step times."""
