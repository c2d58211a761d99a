"""`mlxtune eval`."""

from mlxtune.evaluation.compare import run

__all__ = ["run"]
