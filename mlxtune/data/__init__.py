"""From users' files to batches: records, then rows of tokens, then their order."""
