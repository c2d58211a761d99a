"""`mlxtune plan`: say whether and how a run fits in memory, without training."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from mlxtune.config import Config
from mlxtune.errors import OutOfMemoryError
from mlxtune.session.preview import preview
from mlxtune.text import printable


def run(arguments: argparse.Namespace, config: Config) -> int:
    """Print the plan. If the run does not fit, return the exit code that it would end with."""
    with redirect_stdout(sys.stderr):  # Some models print as they load.
        forecast = preview(config)
    text = json.dumps(forecast.as_json(), indent=2) if arguments.json else forecast.as_text()
    print(printable(text))
    return 0 if forecast.fits else OutOfMemoryError.exit_code
