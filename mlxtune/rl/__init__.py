"""Batches that the model samples itself, and their rewards."""
