"""Long runs of Llama 3 8B on small Macs, whose footprint lags behind the memory that is freed."""

import itertools
from dataclasses import dataclass
from unittest import mock

import psutil

import mlxtune
import twin
from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.datasets import glaive_chats, public_data
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from benchmarks.support.tables import write_table
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.device import system
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.runs import of_kind

OVERNIGHT_ITERS = 7500
PERIOD_ITERS = 1500
LONGEST_ROW = 8192
FOR_BOTH_TRAINERS = {"batch_size": 1, "max_seq_length": LONGEST_ROW, "grad_checkpoint": True}


def lagging_run(scratch, gibibytes, lag_seconds, leaked_bytes):
    """Return a default run's events, and the share of its time that it has spent waiting."""
    dry_runs.choose_mac(gibibytes=gibibytes, lag_seconds=lag_seconds)
    events, waits = [], []

    def leak(_step):
        twin.mac.HOST_BYTES += leaked_bytes

    def sleep(seconds):
        if events:  # A wait before the first event is part of planning.
            waits.append(seconds)
        twin.clock(seconds)

    config = {
        "model": dry_runs.save_model(scratch),
        "adapter_path": str(scratch / "run"),
        "iters": 150,
    }
    train = tiny.texts(360, 20, 600) + tiny.texts(40, 600, 2048, seed=1)
    valid = tiny.texts(8, 20, 2048)
    callbacks = [events.append, on_step(leak)]
    with twin.modelled_time(), mock.patch("time.sleep", sleep), dry_runs.without_files():
        mlxtune.train(config, callbacks, train_data=train, valid_data=valid, quiet=True)
    return events, sum(waits) / sum(step.seconds for step in of_kind(events, "step"))


def lag(_scratch):
    for gibibytes, lag_seconds in itertools.product((16, 32), (2, 5)):
        events, waiting = in_own_process(lagging_run, gibibytes, lag_seconds, 0)
        name = f"{gibibytes} GB, a lag of {lag_seconds} s"
        targets.at_most(f"{name}: alarms", len(of_kind(events, "alarm")), 0)
        targets.at_most(f"{name}: plans", len(of_kind(events, "plan")), 1)
        targets.at_most(f"{name}: share of the time spent waiting", waiting, 0.01)

    events, _ = in_own_process(lagging_run, 16, 5, 256_000)
    named_at = [alarm.iter for alarm in of_kind(events, "alarm") if alarm.cause == "host"]
    name = "256 KB a step on the host, under a lag of 5 s"
    if named_at:
        targets.figure(f"{name}: named after", min(named_at))
    else:
        targets.note(f"{name}: not named")


@dataclass
class Period:
    """The highest of each figure in so many iterations, and the real process at their end."""

    seq_len: int = 0
    active_bytes: int = 0
    peak_bytes: int = 0
    process_bytes: int = 0
    real_bytes: int = 0

    def add(self, step):
        self.seq_len = max(self.seq_len, step.seq_len)
        self.active_bytes = max(self.active_bytes, step.active_bytes)
        self.peak_bytes = max(self.peak_bytes, step.peak_bytes)
        self.process_bytes = max(self.process_bytes, step.process_bytes)


def overnight_config(scratch):
    """Write the model, and return the config."""
    return FOR_BOTH_TRAINERS | {
        "model": dry_runs.save_model_with_real_tokenizer(scratch),
        "data": str(public_data("glaive-toolcall.json")),
        "adapter_path": str(scratch / "run"),
        "chat_template": "chatml",
        "iters": OVERNIGHT_ITERS,
    }


def our_night(scratch):
    """Return the periods, and the plans and alarms. Keeping every event would grow the process."""
    dry_runs.choose_mac("M4 Pro", gibibytes=16, lag_seconds=5)
    periods = [Period() for _ in range(OVERNIGHT_ITERS // PERIOD_ITERS)]
    plans_and_alarms = []

    def note(event):
        if event.event in ("plan", "alarm"):
            plans_and_alarms.append(event)
        elif event.event == "step":
            period = periods[(event.iter - 1) // PERIOD_ITERS]
            period.add(event)
            if event.iter % PERIOD_ITERS == 0:
                system.trim()  # The twin's host is constant, so ask for the real one.
                period.real_bytes = psutil.Process().memory_info().rss
                targets.note(f"{event.iter}: {period}")

    valid = glaive_chats()[:4]
    with twin.modelled_time(), dry_runs.without_files():
        mlxtune.train(overnight_config(scratch), [note], valid_data=valid, quiet=True)
    return periods, plans_and_alarms


def their_peak(scratch):
    """Return mlx-lm's peak in one epoch of the same rows, on a Mac that has room for it."""
    dry_runs.choose_mac("M4 Pro", gibibytes=512)
    config = load_config(overnight_config(scratch))
    files = ModelFiles.find(config.model)
    rows = load_splits(config, files).train.feeds[0].rows
    decode = files.tokenizer().decode
    records = [{"text": decode(row.examples[0].tokens.tolist())} for row in rows]
    settings = FOR_BOTH_TRAINERS | {"iters": len(records)}
    iterations = dry_runs.run_mlx_lm(scratch, config.model, records, settings)
    return max(iteration.peak_bytes for iteration in iterations)


def gigabytes(size):
    return f"{size / 1e9:.3f} GB"


def overnight(_scratch):
    """Run what was reported dead at iteration 7,320, at its real size."""
    peer_bytes = in_own_process(their_peak)
    targets.figure("mlx-lm's peak, in GB", peer_bytes / 1e9)
    periods, plans_and_alarms = in_own_process(our_night)

    table = []
    for number, period in enumerate(periods):
        iterations = f"{number * PERIOD_ITERS + 1:,} to {(number + 1) * PERIOD_ITERS:,}"
        sizes = period.active_bytes, period.peak_bytes, period.process_bytes
        table.append([iterations, *map(gigabytes, sizes)])
    table.append(["mlx-lm, one epoch", "", gigabytes(peer_bytes), ""])
    header = ["Iterations", "Live between steps", "MLX's peak", "Process"]
    write_table("metal overnight", header, table)

    first, last = periods[0], periods[-1]
    real_growth = (last.real_bytes - first.real_bytes) / (OVERNIGHT_ITERS - PERIOD_ITERS)
    targets.at_least("the longest row", last.seq_len, LONGEST_ROW - 1)
    targets.at_most("alarms, and plans after the first", len(plans_and_alarms) - 1, 0)
    targets.at_most("growth of MLX's live bytes", last.active_bytes - first.active_bytes, 0)
    targets.at_most("peak, last period / first", last.peak_bytes / first.peak_bytes, 1.01)
    targets.at_most("real host's bytes an iteration", real_growth, 1000)
