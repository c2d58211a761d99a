"""How often SmolLM2-135M makes the right call for a held-out request, before and after tuning.

python -m benchmarks.function_calling

The run is short, so its result depends much on the seed. Judge a change by all of them.
"""

import json
import tempfile

from benchmarks import targets
from benchmarks.commands import run

SEEDS = range(5)

if __name__ == "__main__":
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            run(
                "lora",
                "-c",
                "configs/function-calling.yaml",
                "--adapter-path",
                scratch,
                "--seed",
                seed,
            )
            metrics = "--metric", "json", "tool_call", "--max-tokens", 40
            found = json.loads(run("eval", scratch, *metrics, "--json"))
        for name, result in zip(("before", "after"), found["results"], strict=True):
            for metric, share in result["metrics"].items():
                label = f"seed {seed}, {name}: {metric}, of {found['rows']}"
                targets.figure(label, share * found["rows"])
