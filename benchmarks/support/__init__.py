"""What the benchmarks share: processes, models, data sets, peers, targets and tables."""
