"""Reads what a model writes: its text, its thinking and its tool calls."""
