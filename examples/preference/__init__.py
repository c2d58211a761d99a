"""A small set of preference pairs."""
