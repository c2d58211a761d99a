"""The trainer and its parts. Start reading at `trainer.py`."""
