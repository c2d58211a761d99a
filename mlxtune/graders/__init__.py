"""Functions that score a model's answers, for `mlxtune eval`."""

from mlxtune.graders.grader import Grader, find_graders

__all__ = ["Grader", "find_graders"]
