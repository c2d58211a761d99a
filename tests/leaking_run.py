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

room, leak = int(sys.argv.pop(1)) * 10**6, int(sys.argv.pop(1))
kept, gradient, show = [], LossRunner.forward_backward, Guard.explain


def leaking_gradient(*arguments):
    kept.extend(megabyte() for _ in range(leak))
    return gradient(*arguments)


def cap(*arguments):
    """Once all threads have their stacks, which count towards the cap but take no memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, -1))
    show(*arguments)


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))  # A restart inherits the cap.
LossRunner.forward_backward, Guard.explain = leaking_gradient, cap
sys.argv += ["--memory-budget", str(system.process_bytes() + room)]
sys.exit(cli.main())
