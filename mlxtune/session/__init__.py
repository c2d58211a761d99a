"""A loaded model that runs rows. Start reading at `session.py`."""
