"""How often SmolLM2-135M makes the right call for a held-out request, before and after tuning.

python -m benchmarks.function_calling
"""

import json
import tempfile

from benchmarks import targets
from benchmarks.commands import run

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run("lora", "-c", "configs/function-calling.yaml", "--adapter-path", scratch)
        metrics = "--metric", "json", "tool_call", "--max-tokens", 40
        found = json.loads(run("eval", scratch, *metrics, "--json"))
    for name, result in zip(("before", "after"), found["results"], strict=True):
        for metric, share in result["metrics"].items():
            targets.figure(f"{name}: {metric}, of {found['rows']}", share * found["rows"])
