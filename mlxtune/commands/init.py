"""`mlxtune init`: write the config of a first run."""

import argparse
import os
import shlex

from mlxtune import notices
from mlxtune.atomic import replacing, writable
from mlxtune.config import Config
from mlxtune.drafting.first_config import draft_config
from mlxtune.errors import InputError


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Choose the settings that are not `given`, and write all to the file `--output`."""
    path = writable("--output", arguments.output)
    if os.path.lexists(path):
        raise InputError(f"--output: {path} exists already. Name another file.")
    draft, verdict = draft_config(given)
    with replacing(path) as partial:
        partial.write_text(draft.text(), "utf-8")
    start = f"mlxtune lora -c {shlex.quote(str(path))}"
    notices.inform("config-written", f"Wrote {path}. {verdict}\nStart the run: {start}")
