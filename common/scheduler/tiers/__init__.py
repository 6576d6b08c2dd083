"""The scheduler's side of the tiers: what to save, what to load, and how long to wait."""
