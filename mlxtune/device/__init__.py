"""The machine: MLX's back end, the system's memory, its limits and meters, and its failures."""
