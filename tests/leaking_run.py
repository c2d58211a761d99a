"""`mlxtune` with a leak inside its step, under a cap on memory that the kernel enforces.

python -m tests.leaking_run MEGABYTES_OF_ROOM MEGABYTES_A_STEP lora -c FILE ...
"""

import resource
import sys

import psutil

from mlxtune import cli
from mlxtune.device import system
from mlxtune.plan.guard import Guard
from mlxtune.session.loss_runner import LossRunner
from tests.faults import megabyte

room = int(sys.argv.pop(1)) * 10**6
megabytes_a_step = int(sys.argv.pop(1))
forward_backward = LossRunner.forward_backward
explain = Guard.explain
kept = []


def leaking_forward_backward(*arguments):
    kept.extend(megabyte() for _ in range(megabytes_a_step))
    return forward_backward(*arguments)


def cap_and_explain(*arguments):
    """Set the cap once all threads have their stacks, which count towards it but take no memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, -1))
    explain(*arguments)


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))  # A restart inherits the cap.
LossRunner.forward_backward = leaking_forward_backward
Guard.explain = cap_and_explain
sys.argv += ["--memory-budget", str(system.process_bytes() + room)]
sys.exit(cli.main())
