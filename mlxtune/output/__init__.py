"""What a run shows and records: the terminal, `metrics.jsonl`, trackers and the report."""
