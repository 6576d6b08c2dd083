"""The memory plan and the division of layers."""
