"""The error for a record that cannot be trained."""


class RecordError(Exception):
    """What is wrong with a record and how to mend it. The caller knows where it is."""
