"""Functions that score a model's answers: the metrics of `mlxtune eval`, and GRPO's rewards."""

from mlxtune.graders.grader import Grader, find_graders, metric_flags
from mlxtune.user_code.files import is_code

__all__ = ["Grader", "find_graders", "is_code", "metric_flags"]
