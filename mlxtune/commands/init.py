"""`mlxtune init`."""

from mlxtune.drafting.first_config import run

__all__ = ["run"]
