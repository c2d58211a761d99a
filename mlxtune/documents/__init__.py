"""Documents: the files of a folder, read as text and split into passages.

The libraries that read and split them are an extra, so `formats` and `splitting` are imported only
on demand.
"""
