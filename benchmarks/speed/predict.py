"""`mlxtune predict` on short rows with SmolLM2-135M-Instruct: against a loop, and at scale."""

import resource
import sys
import time
from pathlib import Path

import mlx_lm
import numpy as np

import mlxtune
from benchmarks.support import targets
from benchmarks.support.mlx_lm_peer import silenced
from benchmarks.support.models import SMOL_INSTRUCT, save_smol
from benchmarks.support.processes import in_own_process
from mlxtune.cli import main as command_line
from mlxtune.prediction.predictor import BATCH_ROWS
from tests.tiny import write_jsonl

MAX_TOKENS = 8


def short_rows(count):
    """Make requests of 4 to 16 words, of which hardly two are equal."""
    words = Path(__file__).with_name("prose.txt").read_text("utf-8").split()
    rng = np.random.default_rng(0)
    places = zip(rng.integers(0, len(words) - 16, count), rng.integers(4, 17, count), strict=True)
    return [{"prompt": " ".join(words[start : start + length])} for start, length in places]


def train_briefly(_scratch, model, run):
    settings = {"model": model, "adapter_path": run, "iters": 1, "batch_size": 1, "val_batches": 0}
    mlxtune.train(settings, train_data=[{"prompt": "Hello", "completion": "Hi."}], quiet=True)


def timed(work, rows):
    """Return the seconds that `work` takes after a first call on one row, and its result."""
    work(rows[:1])
    started = time.perf_counter()
    result = work(rows)
    return time.perf_counter() - started, result


def our_answers(_scratch, run, rows):
    tuned = mlxtune.load(run, quiet=True)
    seconds, found = timed(lambda some: tuned.predict(some, max_tokens=MAX_TOKENS), rows)
    return seconds, [row["prediction"] for row in found]


def answers_in_a_loop(_scratch, model, run, rows):
    loaded, tokenizer = mlx_lm.load(model, adapter_path=run)

    def answer(row):
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return mlx_lm.generate(loaded, tokenizer, prompt, max_tokens=MAX_TOKENS)

    return timed(lambda some: [answer(row) for row in some], rows)


def whole_command(scratch, run, count):
    """Return the command's seconds, with loading the model, and the process's peak in MB."""
    data = write_jsonl(scratch / "rows.jsonl", short_rows(count))
    arguments = ["predict", run, "--data", data, "--output", str(scratch / "answers.csv")]
    started = time.perf_counter()
    with silenced():
        code = command_line([*arguments, "--max-tokens", str(MAX_TOKENS)])
    if code:
        sys.exit(code)
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, peak_bytes / 1e6


def prepared(scratch):
    model, run = save_smol(scratch / "model", SMOL_INSTRUCT), str(scratch / "run")
    in_own_process(train_briefly, model, run)
    return model, run


def against_a_loop(scratch):
    model, run = prepared(scratch)
    rows = short_rows(BATCH_ROWS)
    ours, our_texts = in_own_process(our_answers, run, rows)
    theirs, their_texts = in_own_process(answers_in_a_loop, model, run, rows)
    targets.figure("rows a second, ours", len(rows) / ours)
    targets.figure("rows a second, a loop over mlx_lm.generate", len(rows) / theirs)
    targets.at_least("speed, ours / the loop", theirs / ours, 3)
    are_equal = [own == other for own, other in zip(our_texts, their_texts, strict=True)]
    targets.figure("share of answers that equal the loop's", np.mean(are_equal))


def scaling(scratch):
    _, run = prepared(scratch)
    few_seconds, few_megabytes = in_own_process(whole_command, run, BATCH_ROWS)
    seconds, megabytes = in_own_process(whole_command, run, 10 * BATCH_ROWS)
    targets.figure(f"seconds for {BATCH_ROWS} rows", few_seconds)
    targets.figure(f"peak MB for {BATCH_ROWS} rows", few_megabytes)
    targets.at_most("time, ten times the rows", seconds / few_seconds, 11)
    targets.at_most("peak memory, ten times the rows", megabytes / few_megabytes, 1.05)
