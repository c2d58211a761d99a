"""Notice that memory grows, and name what holds it."""
