"""The scheduler core, the block pool and the ledger: integers only."""
