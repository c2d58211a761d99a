"""SmolVLM-256M on generated pictures: what it learns, and its speed against mlx-vlm's trainer.

python -m benchmarks.vision [learning] [speed]
"""

import json
import random
import sys
import time
from pathlib import Path

import mlx.core as mx
import mlx_vlm
import yaml

import mlxtune
from benchmarks import mlx_vlm_trainer, targets
from benchmarks.alone import alone
from benchmarks.commands import run
from examples.jsonl import as_jsonl
from examples.pictures import generate
from mlxtune.model.files import ModelFiles

CONFIG = "configs/vision.yaml"
ROWS, BATCH = 8, 4


def rows_of(folder, split):
    rows = map(json.loads, (folder / f"{split}.jsonl").read_text("utf-8").splitlines())
    return [row | {"image": str(folder / row["image"])} for row in rows]


def learning(scratch):
    """The shipped example, judged by `eval` on its test set, also with its pictures shuffled."""
    generate.generate(data := scratch / "data")
    run("lora", "-c", CONFIG, "--data", data, "--adapter-path", scratch / "run")
    rows = rows_of(data, "test")
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    mixed = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    (scratch / "test.jsonl").write_text(as_jsonl(mixed), "utf-8")

    def right(*flags):
        shown = run("eval", scratch / "run", "--json", "--max-tokens", 12, *flags)
        return [result["metrics"]["exact"] for result in json.loads(shown)["results"]]

    before, after = right()
    targets.at_most("exactly right, before", before, 0.3)
    targets.at_least("exactly right, after", after, 0.9)
    chance = 1 / len(generate.BINS)
    margin = 2 * (chance * (1 - chance) / len(rows)) ** 0.5
    shuffled = right("--data", scratch / "test.jsonl")[1]
    targets.at_most(f"with shuffled pictures (chance is {chance:.2f})", shuffled, chance + margin)


def workload(scratch):
    generate.generate(scratch / "data")
    config = yaml.safe_load(Path(CONFIG).read_bytes())
    keys = "model", "image_processor_kwargs"
    return {key: config[key] for key in keys}, rows_of(scratch / "data", "train")[:ROWS]


def ours(scratch):
    """When the run began to work on its data, and when each iteration ended."""
    (config, rows), times = workload(scratch), []
    config |= {"adapter_path": str(scratch / "run"), "epochs": 3, "val_batches": 0}

    def note(event):
        if event.event == "step":
            times.append(time.perf_counter())

    config["batch_size"] = BATCH
    trainer = mlxtune.Trainer(config, train_data=rows, callbacks=[note], quiet=True)
    times.append(time.perf_counter())
    trainer.fit()
    return times


def theirs(scratch):
    (config, rows), times = workload(scratch), []
    model, processor = mlx_vlm.load(str(ModelFiles.find(config["model"]).fetch_weights()))
    model.set_dtype(mx.float32)  # As ours on the CPU.
    mx.eval(model.parameters())
    vars(processor.image_processor).update(config["image_processor_kwargs"])
    settings = {"batch_size": BATCH, "iters": 3 * ROWS // BATCH}
    times.append(time.perf_counter())
    mlx_vlm_trainer.train(
        scratch, model, processor, rows, lambda _: times.append(time.perf_counter()), **settings
    )
    return times


def speed():
    epoch = ROWS // BATCH
    (our_first, our_later), (their_first, their_later) = (
        (times[epoch] - times[0], (times[-1] - times[epoch]) / 2)
        for times in (alone(ours), alone(theirs))
    )
    targets.figure("a later epoch, ours: seconds", our_later)
    targets.figure("a later epoch, theirs: seconds", their_later)
    targets.at_least("speed from the second epoch, ours / theirs", their_later / our_later, 4)
    targets.figure("speed in the first epoch, with the fill", their_first / our_first)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["learning", "speed"]:
        {"learning": lambda: alone(learning), "speed": speed}[part]()
    targets.finish()
