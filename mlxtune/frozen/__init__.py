"""The frozen cache: what the blocks below the trained ones make of each row, kept on disk."""
