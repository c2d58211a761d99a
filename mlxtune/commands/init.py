"""`mlxtune init`: write the config of a first run."""

import argparse
import os
import shlex
from pathlib import Path

from mlxtune import notices
from mlxtune.atomic import replacing, writable
from mlxtune.config import Config
from mlxtune.config.flags import as_typed
from mlxtune.drafting.document_steps import documents_in, steps
from mlxtune.drafting.first_config import draft_config
from mlxtune.errors import InputError
from mlxtune.text import printable


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Choose the settings that are not `given`, and write all to the file `--output`.

    For documents, it prints the steps that lead to a config instead.
    """
    path = writable("--output", arguments.output)
    if os.path.lexists(path):
        raise InputError(f"--output: {path} exists already. Name another file.")
    if documents := documents_in(given):
        print(printable(steps(documents, given, _flags_beside_the_data(arguments, path), path)))
        return
    draft, verdict = draft_config(given)
    with replacing(path) as partial:
        partial.write_text(draft.text(), "utf-8")
    start = f"mlxtune lora -c {shlex.quote(str(path))}"
    notices.inform("config-written", f"Wrote {path}. {verdict}\nStart the run: {start}")


def _flags_beside_the_data(arguments: argparse.Namespace, output: Path) -> list[str]:
    flags = as_typed(arguments, without=["data"])
    if arguments.config:
        flags.append(f"--config={arguments.config}")
    if output != Path("config.yaml"):
        flags.append(f"--output={output}")
    return flags
