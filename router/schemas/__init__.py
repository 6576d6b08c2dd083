"""Turns a client's JSON schema into one that llguidance can enforce."""
