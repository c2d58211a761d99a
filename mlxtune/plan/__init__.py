"""Plan a step so that it fits the memory budget, and keep a run to that plan."""
