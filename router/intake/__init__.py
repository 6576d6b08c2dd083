"""What every request must pass: its key, its limits, the shared budgets and its parameters."""
