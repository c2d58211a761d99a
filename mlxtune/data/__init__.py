"""From users' files to batches: `read` records, `encode` them as rows, store and order those."""
