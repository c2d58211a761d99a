"""SmolLM2-135M-Instruct distilled from the 360M model, against plain tuning on the same rows."""

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import glaive_chats
from benchmarks.support.models import SMOL_INSTRUCT
from benchmarks.support.processes import mlxtune_eval
from tests import tiny

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def first_exchanges():
    """Yield the start of each chat in which a short request gets a long answer, cut short."""
    for chat in glaive_chats():
        request, answer = chat["conversations"][:2]
        if answer["from"] == "gpt" and len(request["value"]) < 300 < len(answer["value"]):
            yield {"prompt": request["value"], "completion": answer["value"][:400]}


def main(scratch):
    config = {
        "model": SMOL_INSTRUCT,
        "data": tiny.write_jsonl(scratch / "rows.jsonl", first_exchanges()),
        "valid_fraction": 0.25,
        "epochs": 2,
        "train_on": "assistant",
        "learning_rate": 1e-4,
        "lr_schedule": "cosine",
    }
    distilled_run = str(scratch / "distilled")
    plain_run = str(scratch / "plain")
    distilling = {"objective": "distill", "teacher": TEACHER, "adapter_path": distilled_run}
    mlxtune.train(config | distilling, quiet=True)
    result = mlxtune.train(config | {"adapter_path": plain_run}, quiet=True)

    scores = mlxtune_eval(distilled_run, plain_run, "--max-tokens", 1)
    base, distilled, plain = scores["results"]
    targets.note(f"{result.iters} iterations, and {scores['rows']} held-out rows")
    targets.figure("held-out KL from the teacher, the base model", base["loss"])
    targets.figure("held-out KL from the teacher, distilled", distilled["loss"])
    targets.figure("held-out KL from the teacher, plainly tuned", plain["loss"])
    targets.figure("margin of their difference", plain["against_first"]["loss"]["margin"])
    targets.at_most("distilled / plainly tuned", distilled["loss"] / plain["loss"], 1)
