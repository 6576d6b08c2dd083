"""The grammar that a reply must follow."""
