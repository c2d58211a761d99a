"""A small function-calling data set, and a demonstration that trains on it."""
