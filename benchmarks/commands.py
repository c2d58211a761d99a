"""Run mlxtune's commands as a user would."""

import subprocess
import sys


def run(*arguments):
    """Returns standard output. Notices show only if the command fails."""
    command = [sys.executable, "-m", "mlxtune", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
