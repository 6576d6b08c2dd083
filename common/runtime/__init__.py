"""The process around a stage: its loop, its links and its heartbeat."""
