"""`mlxtune report`: write a web page about one run, or one that compares several."""

import argparse
from pathlib import Path

from mlxtune.atomic import writable
from mlxtune.config.stored import run_folder
from mlxtune.output.report.page import write_comparison, write_report
from mlxtune.text import printable


def run(arguments: argparse.Namespace) -> None:
    """Write the page, and print its path."""
    folders = [_folder_of(name) for name in arguments.runs]
    output = writable("--output", arguments.output) if arguments.output else None
    if len(folders) == 1:
        page = write_report(folders[0], output)
    else:
        page = write_comparison(folders, output)
    print(printable(str(page)))


def _folder_of(name: str) -> Path:
    """Return the folder of the run that a path belongs to. The folder itself keeps its spelling."""
    place = Path(name).expanduser()
    folder = run_folder(place)
    return place if folder == place.resolve() else folder
