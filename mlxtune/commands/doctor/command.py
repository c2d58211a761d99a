"""Run every check, and report."""

import argparse
import json
import logging
import platform
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from mlxtune import notices
from mlxtune.atomic import writable, write_json
from mlxtune.commands.doctor import device_checks, race
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.commands.doctor.privacy import without_paths
from mlxtune.commands.doctor.run_checks import RunChecks
from mlxtune.device import backend, limits, system
from mlxtune.engine.patches import swapped
from mlxtune.text import size

FORMAT_VERSION = 1


def run(arguments: argparse.Namespace) -> int:
    """Run the checks, and return the exit code. With `--json -`, the output is JSON alone."""
    prints_json = arguments.json == "-"
    json_file = writable("--json", arguments.json) if arguments.json not in (None, "-") else None
    say = partial(print, file=sys.stderr if prints_json else sys.stdout, flush=True)
    backend.warn_if_slow()
    findings: dict[str, Finding] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, check in checks(Path(scratch)).items():
            findings[name] = _run_check(check)
            say(_line(name, findings[name]))

    machine = _describe_machine()
    failed = sum(not finding.ok for finding in findings.values())
    say(f"\n{failed} of {len(findings)} checks failed." if failed else "\nEvery check passed.")
    say("For a bug report, paste this. It names no file, user or host.\n\n```text")
    for key, value in machine.items():
        say(f"{key}: {value}")
    for name, finding in findings.items():
        say(_line(name, finding))
        if isinstance(finding, race.Race):
            say(f"\n{finding.report()}")
    say("```")

    results = [{"name": name, **asdict(finding)} for name, finding in findings.items()]
    report = {"format_version": FORMAT_VERSION, "machine": machine, "checks": results}
    if prints_json:
        print(json.dumps(report, indent=2))
    elif json_file:
        write_json(json_file, report)
    return 1 if failed else 0


def checks(scratch: Path) -> dict[str, Callable[[], Finding]]:
    """Return every check by its name. They may write to the folder `scratch`."""
    runs = RunChecks(scratch)
    return {
        "gradients in float32": partial(device_checks.gradients, mx.float32),
        "gradients in bfloat16": partial(device_checks.gradients, mx.bfloat16),
        "gradients in 4 bits": partial(device_checks.gradients, mx.bfloat16, bits=4),
        "plan": runs.plan,
        "quiet alarm": runs.quiet_alarm,
        "loud alarm": runs.loud_alarm,
        "resume": runs.resume,
        "footprint's lag": device_checks.footprint,
        "fastest tile": device_checks.fastest_tile,
        "race against mlx-lm": partial(race.run, scratch / "race"),
    }


def _run_check(check: Callable[[], Finding]) -> Finding:
    """Run a check without printing its runs' notices. If it raises, it has failed."""
    try:
        with swapped(notices.logger, "handlers", [logging.NullHandler()]):
            return check()
    except Exception as error:  # Whatever goes wrong here is what the user came to learn.
        return Finding(False, f"It raised {type(error).__name__}: {without_paths(error)}.")


def _line(name: str, finding: Finding) -> str:
    return f"{'passed' if finding.ok else 'FAILED'}  {name}. {finding.detail}"


def _describe_machine() -> dict[str, str]:
    operating_system = f"{platform.system()} {platform.mac_ver()[0]}".strip()
    memory = size(system.ceiling_bytes())
    recommended = limits.recommended_bytes()
    if recommended:
        memory += f", of which Metal recommends {size(recommended)}"
    return {
        "system": f"{operating_system}, {platform.machine()}",
        "device": str(mx.device_info().get("device_name") or "unknown"),
        "back end": "CPU" if backend.on_cpu() else "GPU",
        "memory": memory,
        "python": platform.python_version(),
        **{name: version(name) for name in ("mlxtune", "mlx", "mlx-lm")},
    }
