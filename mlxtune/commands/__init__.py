"""The commands. `table.py` lists them, and each has a module or a package here."""
