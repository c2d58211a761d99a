"""Sample tokens from a model, and parse them into a message."""
