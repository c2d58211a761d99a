"""Real-size models under the Metal twin. Every figure is simulated.

Importing this package starts the twin, so it has to come before MLX is imported.
"""

import sys

import twin

if sys.platform == "darwin":
    print("This benchmark simulates a Mac on Linux. Here, run mlxtune bench-checkpointing.")
    sys.exit()
twin.start(dry=True)
