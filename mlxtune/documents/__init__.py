"""Documents: the files of a folder, read as text and split into passages.

The libraries that read and split them are an extra, so only `folder`, `listing`, `document` and
`passage` can be imported without it.
"""
