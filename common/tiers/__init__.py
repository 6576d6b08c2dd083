"""Where the prefix cache keeps what the pool has no room for."""
