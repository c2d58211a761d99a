"""Where the data is, and its records with the place that each came from."""
