"""What one stage runs."""
