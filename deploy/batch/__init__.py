"""Files in OpenAI's batch format, as a front on the engine. Start with `run.py`."""
