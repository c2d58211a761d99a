"""A run from start to finish: preparation, the loop, its folder and its display."""
