"""`mlxtune bench-checkpointing`: the memory and time of one step, run in several ways."""
