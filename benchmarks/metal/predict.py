"""Predicting on short rows with 4-bit Llama 3 8B, against a loop over `mlx_lm.generate`.

The twin's tokenizer has a token for each character, and every answer runs to its limit.
"""

import mlx.core as mx

import mlxtune
import twin
from benchmarks.metal import dry_runs
from benchmarks.speed import predict
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from mlxtune.prediction.predictor import BATCH_ROWS

CHARACTERS_FOR_A_TOKEN = 4


def short_rows(count):
    """Make requests of as many tokens as a real tokenizer would give the CPU's benchmark."""
    return [
        {"prompt": row["prompt"][::CHARACTERS_FOR_A_TOKEN]} for row in predict.short_rows(count)
    ]


def train_briefly(_scratch, model, run):
    dry_runs.choose_mac()
    predict.train_briefly(_scratch, model, run)


def simulated(scratch, work, *arguments):
    """Return the seconds of one of the CPU's benchmarks, by the twin's clock."""
    dry_runs.choose_mac()
    with twin.modelled_time():
        return work(scratch, *arguments)[0]


def peak_bytes(_scratch, run, rows):
    """Return MLX's highest peak in any batch."""
    dry_runs.choose_mac()
    tuned = mlxtune.load(run, quiet=True)
    sample = tuned.session.sample
    peaks = []

    def measured(*arguments):
        samples = sample(*arguments)
        peaks.append(mx.get_peak_memory())
        return samples

    tuned.session.sample = measured
    tuned.predict(rows, max_tokens=predict.MAX_TOKENS)
    return max(peaks)


def main(scratch):
    model, run = dry_runs.save_model(scratch), str(scratch / "run")
    in_own_process(train_briefly, model, run)
    few, many = short_rows(BATCH_ROWS), short_rows(10 * BATCH_ROWS)
    ours = in_own_process(simulated, predict.our_answers, run, few)
    theirs = in_own_process(simulated, predict.answers_in_a_loop, model, run, few)
    targets.figure("rows a second, ours", len(few) / ours)
    targets.figure("rows a second, a loop over mlx_lm.generate", len(few) / theirs)
    targets.at_least("speed, ours / the loop", theirs / ours, 3)
    longer = in_own_process(simulated, predict.our_answers, run, many)
    targets.at_most("time, ten times the rows", longer / ours, 11)
    low, high = (in_own_process(peak_bytes, run, rows) for rows in (few, many))
    targets.figure(f"peak MB for {BATCH_ROWS} rows", low / 1e6)
    targets.at_most("peak memory, ten times the rows", high / low, 1.05)
