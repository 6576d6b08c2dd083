"""An engine is a started cluster and its request path. Start with `engine.py`."""
