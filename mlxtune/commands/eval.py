"""`mlxtune eval`: compare runs with their base model, and print the result."""

import argparse
import json

from mlxtune.config import Config
from mlxtune.evaluation.compare import Request, add_to_reports, compare
from mlxtune.output import evaluation
from mlxtune.text import printable


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Measure the base model and each run, print the result, and add it to the runs' reports."""
    request = Request(arguments.metric, arguments.rows, arguments.max_tokens)
    result = compare(arguments.runs, given, request)
    print(json.dumps(result, indent=2) if arguments.json else printable(evaluation.as_text(result)))
    add_to_reports(result, arguments.runs)
