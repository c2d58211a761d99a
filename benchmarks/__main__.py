"""Print figures beside their targets. The exit code is 1 if a target is missed or a part fails.

With no subject, every part runs, which takes hours on a CPU. The figures of `metal` are simulated.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.subjects import SUBJECTS
from benchmarks.support import targets


def listing():
    lines = []
    for subject, parts in SUBJECTS.items():
        lines.append(subject)
        for name, part in parts.items():
            usage = f"{name} {part.arguments}"
            lines.append(f"  {usage:24}{part.summary}")
    return "\n".join(lines)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("subject", nargs="?", metavar="SUBJECT", choices=SUBJECTS)
    parser.add_argument("part", nargs="?", metavar="PART", help="by default, all of the subject")
    parser.add_argument("words", nargs="*", metavar="ARGUMENT", help="for a part that takes any")
    given = parser.parse_args()
    if given.part is not None:
        parts = SUBJECTS[given.subject]
        if given.part not in parts:
            parser.error(f"{given.subject} has no part {given.part}. It has {', '.join(parts)}.")
        if given.words and not parts[given.part].arguments:
            parser.error(f"{given.subject} {given.part} takes no arguments. Name a single part.")
    return given


def run_part(part, words):
    module, _, name = part.function.rpartition(".")
    function = getattr(import_module(f"benchmarks.{module}"), name)
    with tempfile.TemporaryDirectory() as scratch:
        function(Path(scratch), *words)
    if targets.missed:
        sys.exit(1)


def run_subjects(subjects):
    """Run each part in a process of its own, since parts patch MLX or start the twin."""
    failed = []
    for subject in subjects:
        for part in SUBJECTS[subject]:
            print(f"\n== {subject} {part}", flush=True)
            command = [sys.executable, "-m", "benchmarks", subject, part]
            if subprocess.run(command, check=False).returncode:
                failed.append(f"{subject} {part}")
    if failed:
        sys.exit(f"Missed a target or failed: {', '.join(failed)}.")


def main():
    given = parse_arguments()
    if given.subject is None:
        run_subjects(SUBJECTS)
    elif given.part is None:
        run_subjects([given.subject])
    else:
        run_part(SUBJECTS[given.subject][given.part], given.words)


if __name__ == "__main__":
    main()
