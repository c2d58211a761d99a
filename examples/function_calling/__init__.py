"""A small function-calling data set, and the quick start that trains on it."""
