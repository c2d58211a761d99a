"""`mlxtune questions`: have a model write questions and answers about documents."""

import argparse
import shlex

from mlxtune.config import Config
from mlxtune.questioning.job import update_questions
from mlxtune.text import printable


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Bring the file `--output` up to date, and say what comes next."""
    summary = update_questions(given, arguments.output, arguments.per_fact)
    init = shlex.join(["mlxtune", "init", "--model", given.model, "--data", str(summary.output)])
    print(printable(f"{summary}\nRead them and correct any that are wrong. Then: {init}"))
