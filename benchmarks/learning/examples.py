"""What the shipped examples in configs/ learn, judged on rows that they have not trained on."""

import json
import math
import random
import shutil
import time

import mlx.core as mx
import mlx_lm

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import picture_rows, read_jsonl
from benchmarks.support.mlx_lm_peer import token_losses
from benchmarks.support.models import save_smol
from benchmarks.support.processes import mlxtune_command, mlxtune_eval
from benchmarks.support.runs import shipped_config
from examples.lookup import generate as lookup
from examples.lookup import parcels
from examples.pictures import generate as pictures
from examples.preference.generate import FOLDER as PAIRS_FOLDER
from tests import tiny


def train_example(name, run, *flags):
    mlxtune_command("lora", "-c", f"configs/{name}", "--adapter-path", run, *flags)


def metrics_before_and_after(run, *flags):
    base, tuned = mlxtune_eval(run, *flags)["results"]
    return base["metrics"], tuned["metrics"]


def at_chance(name, share, chance, rows):
    """Hold a share of right answers to that of guessing, within two standard errors."""
    margin = 2 * math.sqrt(chance * (1 - chance) / rows)
    targets.at_most(f"{name} (chance is {chance:.2f})", share, chance + margin)


def tool_calls(scratch):
    """Count the right calls. The run is short and depends much on its seed, so judge by all."""
    for seed in range(5):
        run = scratch / str(seed)
        train_example("function-calling.yaml", run, "--seed", seed)
        scores = mlxtune_eval(run, "--metric", "json", "tool_call", "--max-tokens", 40)
        rows = scores["rows"]
        for when, result in zip(("before", "after"), scores["results"], strict=True):
            for metric, share in result["metrics"].items():
                targets.figure(f"seed {seed}, {when}: {metric}, of {rows}", share * rows)


def preference_accuracy(folder, adapter_path):
    """Return the share of held-out pairs whose chosen answer is the likelier, by mlx-lm alone."""
    model, tokenizer = mlx_lm.load(folder, adapter_path=adapter_path)

    def answer_loss(pair, side):
        tokens = [*tokenizer.encode(pair["prompt"] + pair[side]), tokenizer.eos_token_id]
        prompt_tokens = len(tokenizer.encode(pair["prompt"]))
        return float(token_losses(model, mx.array([tokens]))[0, prompt_tokens - 1 :].sum())

    pairs = read_jsonl(PAIRS_FOLDER / "test.jsonl")
    right = sum(answer_loss(pair, "chosen") < answer_loss(pair, "rejected") for pair in pairs)
    return right / len(pairs)


def preference(scratch):
    model = save_smol(scratch / "model")
    before = preference_accuracy(model, None)
    targets.figure("held-out accuracy, before", before)
    for objective in ("dpo", "orpo"):
        run = str(scratch / objective)
        settings = {"objective": objective, "adapter_path": run}
        mlxtune.train(shipped_config("preference.yaml") | settings)
        after = preference_accuracy(model, run)
        targets.at_least(f"held-out accuracy, after {objective}", after, before + 0.01)


def grpo(scratch):
    """Judge by `eval` on the test set, with room for long answers."""
    run = scratch / "run"
    started = time.perf_counter()
    train_example("grpo.yaml", run)
    minutes = (time.perf_counter() - started) / 60
    before, after = metrics_before_and_after(run, "--metric", "exact", "number", "--max-tokens", 64)
    targets.at_most("exactly right, before", before["exact"], 0.3)
    targets.at_least("exactly right, after", after["exact"], 0.8)
    targets.figure("the last number is right, before", before["number"])
    targets.figure("the last number is right, after", after["number"])
    targets.at_most("minutes of training", minutes, 20)


def shuffled_lookup(folder):
    """Copy the tool beside a table that gives each parcel another's route, and return its name."""
    codes = list(parcels.PARCELS)
    random.Random(0).shuffle(codes)
    others = codes[1:] + codes[:1]
    table = {code: parcels.PARCELS[other] for code, other in zip(codes, others, strict=True)}
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "parcels.json").write_text(json.dumps(table))
    return f"{shutil.copy(parcels.__file__, folder)}:lookup"


def agent(scratch):
    """Judge both stages by `eval` on the test set, and again with the tool's answers shuffled."""
    sft_run = scratch / "sft"
    grpo_run = scratch / "grpo"
    train_example("lookup-sft.yaml", sft_run)
    started = time.perf_counter()
    train_example("lookup-grpo.yaml", grpo_run, "--resume-adapter-file", sft_run)
    targets.figure("minutes of GRPO", (time.perf_counter() - started) / 60)

    flags = ("--max-turns", 2, "--max-tokens", 24)
    scores = mlxtune_eval(grpo_run, sft_run, "--tools", f"{parcels.__file__}:lookup", *flags)
    base, after_grpo, after_sft = (result["metrics"]["exact"] for result in scores["results"])
    targets.figure("test questions", scores["rows"])
    targets.at_most("right answers, base", base, 0.4)
    targets.at_most("right answers, after SFT", after_sft, 0.4)
    targets.at_least("right answers, after GRPO", after_grpo, 0.8)

    tool = shuffled_lookup(scratch / "shuffled")
    _, shuffled = metrics_before_and_after(grpo_run, "--tools", tool, *flags)
    chance = 1 / len(lookup.CITIES.split())
    at_chance("with the tool's answers shuffled", shuffled["exact"], chance, scores["rows"])


def vision(scratch):
    """Judge by `eval` on the test set, and again with its pictures shuffled among the rows."""
    data = scratch / "data"
    run = scratch / "run"
    pictures.generate(data)
    train_example("vision.yaml", run, "--data", data)
    before, after = metrics_before_and_after(run, "--max-tokens", 12)
    targets.at_most("exactly right, before", before["exact"], 0.3)
    targets.at_least("exactly right, after", after["exact"], 0.9)

    rows = picture_rows(data, "test")
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    mixed = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    file = tiny.write_jsonl(scratch / "test.jsonl", mixed)
    _, shuffled = metrics_before_and_after(run, "--max-tokens", 12, "--data", file)
    at_chance("with shuffled pictures", shuffled["exact"], 1 / len(pictures.BINS), len(rows))
