"""SmolLM2-135M-Instruct distilled from the 360M model, against plain tuning on the same rows.

python -m benchmarks.distillation
"""

import json
import tempfile
from pathlib import Path

import mlxtune
from benchmarks import targets
from benchmarks.commands import run
from benchmarks.models import SMOL
from benchmarks.public_data import public
from tests import tiny

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def chats():
    """The first exchange of those that call no tool, cut short."""
    for chat in json.loads(public("glaive-toolcall.json").read_bytes()):
        asked, answered = chat["conversations"][:2]
        if answered["from"] == "gpt" and len(asked["value"]) < 300 < len(answered["value"]):
            yield {"prompt": asked["value"], "completion": answered["value"][:400]}


def main(scratch):
    data = tiny.write_jsonl(scratch / "rows.jsonl", chats())
    config = {"model": f"{SMOL}-Instruct", "data": data, "valid_fraction": 0.25, "epochs": 2}
    config |= {"train_on": "assistant", "learning_rate": 1e-4, "lr_schedule": "cosine"}
    runs = {"distilled": {"objective": "distill", "teacher": TEACHER}, "plainly tuned": {}}
    for name, own in runs.items():
        result = mlxtune.train(config | own | {"adapter_path": str(scratch / name)}, quiet=True)
    shown = json.loads(run("eval", *(scratch / name for name in runs), "--json", "--max-tokens", 1))
    print(f"       {result.iters} iterations, and {shown['rows']} held-out rows")
    base, distilled, plain = shown["results"]
    for name, found in zip(("the base model", *runs), (base, distilled, plain), strict=True):
        targets.figure(f"held-out KL from the teacher, {name}", found["loss"])
    targets.figure("margin of their difference", plain["against_first"]["loss"]["margin"])
    targets.at_most("distilled / plainly tuned", distilled["loss"] / plain["loss"], 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
    targets.finish()
