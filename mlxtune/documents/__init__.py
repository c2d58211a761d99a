"""Documents: the files of a folder, read as text and split into passages."""
