"""Run every check, and report."""

import argparse
import json
import logging
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune.atomic import writable, write_json
from mlxtune.commands.doctor import device_checks
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.commands.doctor.run_checks import Runs
from mlxtune.device import backend, limits, system
from mlxtune.engine.patches import swapped
from mlxtune.errors import first_line
from mlxtune.text import printable, size

FORMAT_VERSION = 1
_PATH = re.compile(r"(?<!\w)~?/[^:'\"]+")  # Up to a quote or a colon, as a name may have spaces.


def run(arguments: argparse.Namespace) -> int:
    """Run the checks, and return the exit code. With `--json -`, the output is JSON alone."""
    json_file = arguments.json
    target = writable("--json", json_file) if json_file not in (None, "-") else None
    say = partial(print, file=sys.stderr if json_file == "-" else sys.stdout, flush=True)
    backend.warn_if_slow()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, check in checks(Path(scratch)).items():
            results.append({"name": name, **asdict(_outcome(check))})
            say(_line(results[-1]))
    machine, failed = _machine(), sum(not result["ok"] for result in results)
    say(f"\n{failed} of {len(results)} checks failed." if failed else "\nEvery check passed.")
    say("For a bug report, paste this. It names no file, user or host.\n\n```text")
    say(*(f"{key}: {value}" for key, value in machine.items()), *map(_line, results), sep="\n")
    say("```")
    report = {"format_version": FORMAT_VERSION, "machine": machine, "checks": results}
    if json_file == "-":
        print(json.dumps(report, indent=2))
    elif target:
        write_json(target, report)
    return int(bool(failed))


def checks(scratch: Path) -> dict[str, Callable[[], Finding]]:
    runs = Runs(scratch)
    return {
        "gradients in float32": partial(device_checks.gradients, mx.float32),
        "gradients in bfloat16": partial(device_checks.gradients, mx.bfloat16),
        "gradients in 4 bits": partial(device_checks.gradients, mx.bfloat16, 4),
        "plan": runs.plan,
        "quiet alarm": runs.quiet_alarm,
        "loud alarm": runs.loud_alarm,
        "resume": runs.resume,
        "footprint's lag": device_checks.footprint,
        "fastest tile": device_checks.fastest_tile,
    }


def _outcome(check: Callable[[], Finding]) -> Finding:
    """A check that raises has failed. Its runs' own notices are left out."""
    logger = logging.getLogger("mlxtune")
    try:
        with swapped(logger, "handlers", [logging.NullHandler()]):
            return check()
    except Exception as error:  # Whatever goes wrong here is what the user came to learn.
        said = printable(_PATH.sub("(a path)", first_line(error)))
        return Finding(False, f"It raised {type(error).__name__}: {said}.")


def _line(result: dict[str, Any]) -> str:
    return f"{'passed' if result['ok'] else 'FAILED'}  {result['name']}. {result['detail']}"


def _machine() -> dict[str, str]:
    recommended = limits.recommended_bytes()
    return {
        "system": f"{platform.system()} {platform.mac_ver()[0]}".strip()
        + f", {platform.machine()}",
        "device": str(mx.device_info().get("device_name") or "unknown"),
        "back end": "CPU" if backend.on_cpu() else "GPU",
        "memory": size(system.ceiling_bytes())
        + (f", of which Metal recommends {size(recommended)}" if recommended else ""),
        "python": platform.python_version(),
        **{name: version(name) for name in ("mlxtune", "mlx", "mlx-lm")},
    }
