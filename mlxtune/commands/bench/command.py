"""Measure a step under each method, and print the results as a table."""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from rich import box
from rich.console import Console
from rich.table import Table

from mlxtune import notices
from mlxtune.atomic import writable, write_json
from mlxtune.commands.bench import isolation
from mlxtune.commands.bench.workload import BUILT_IN_BLOCKS, NARROW_LLAMA, Workload
from mlxtune.device import backend
from mlxtune.errors import InputError, MlxtuneError, OutOfMemoryError
from mlxtune.model.files import ModelFiles
from mlxtune.text import printable, size

FORMAT_VERSION = 1
TITLES = {
    "plain": "no checkpointing",
    "mlx-lm": "mlx-lm checkpointing",
    "mlx-lm-linear": "+ linear attention",
    "mlxtune-keep": "mlxtune, no recompute",
    "mlxtune": "mlxtune checkpointing",
    "mlxtune-disk": "+ inputs on disk",
}


def run(arguments: argparse.Namespace) -> None:
    """Measure every method, and print, store and draw the results as the flags ask."""
    json_file = writable("--json", arguments.json) if arguments.json not in (None, "-") else None
    picture = writable("--plot", arguments.plot) if arguments.plot else None
    if picture and picture.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError(f"--plot: {picture} has no known format. End it in .svg, .png or .pdf.")
    backend.warn_if_slow()
    work = _workload(arguments)
    methods = list(TITLES)
    if not backend.on_cpu():  # Metal's attention is linear in memory already.
        methods.remove("mlx-lm-linear")
    if not arguments.offload:
        methods.remove("mlxtune-disk")
    rows = compare(work, methods)
    settings = dataclasses.asdict(work)
    del settings["folder"]
    report = {
        "format_version": FORMAT_VERSION,
        "model": arguments.model or "built-in",
        "device": mx.device_info().get("device_name"),
        "versions": {name: version(name) for name in ("mlxtune", "mlx", "mlx-lm")},
        "settings": settings,
        "rows": rows,
    }
    if arguments.json == "-":
        print(json.dumps(report, indent=2))
    else:
        print_table(rows)
    if json_file:
        write_json(json_file, report)
    if picture:
        from mlxtune.commands.bench.picture import draw

        built_in = f"Llama 3 8B at a sixteenth of its width, {BUILT_IN_BLOCKS} blocks"
        draw(rows, TITLES, printable(arguments.model or built_in), picture)


def _workload(arguments: argparse.Namespace) -> Workload:
    seq_lens = sorted(set(arguments.seq_len or [256, 512, 1024]))
    folder = None
    vocabulary = NARROW_LLAMA["vocab_size"]
    if arguments.model:
        files = ModelFiles.find(arguments.model)
        positions = files.setting("n_positions")
        if positions and seq_lens[-1] > positions:
            raise InputError(f"--seq-len: this model has {positions} positions. Ask for less.")
        folder = str(files.fetch_weights())
        vocabulary = files.setting("vocab_size") or 100
    return Workload(
        folder=folder,
        vocabulary=vocabulary,
        seq_lens=seq_lens,
        batch_size=arguments.batch_size,
        num_layers=arguments.num_layers,
        rank=arguments.rank or (8 if folder else 1),
        tile_tokens=arguments.tile_tokens,
        steps=arguments.steps,
        cpu_float32=arguments.cpu_float32,
        budget_bytes=arguments.memory_budget or isolation.default_budget(),
    )


def compare(work: Workload, methods: Iterable[str]) -> list[dict[str, Any]]:
    """Measure the methods, and return a row for each length and method.

    Lengths ascend, so a method ends at the first length that does not fit.
    """
    rows = []
    with tempfile.TemporaryDirectory(prefix="mlxtune-bench-") as scratch:
        for method in methods:
            notices.inform("measuring", f"Measuring {method} ...")
            measured = iter(_run_worker(method, work, Path(scratch)))
            for seq_len in work.seq_lens:
                found = next(measured, {})
                rows.append({"method": method, "seq_len": seq_len, "fits": bool(found), **found})
    return sorted(rows, key=lambda row: row["seq_len"])


def _run_worker(method: str, work: Workload, scratch: Path) -> list[dict[str, Any]]:
    """Measure a method in a new process. Return the figures of each length that has fitted."""
    results = scratch / method
    results.touch()
    arguments = [method, json.dumps(dataclasses.asdict(work)), str(scratch)]
    try:
        isolation.run_worker("mlxtune.commands.bench.worker", arguments)
    except OutOfMemoryError:
        pass  # The lengths before this one have their figures.
    except InputError:
        raise
    except MlxtuneError as failure:
        raise MlxtuneError(f"Measuring {method} failed: {failure}") from None
    return [json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]


def print_table(rows: list[dict[str, Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Tokens", "Method", "Step peak", "Step time", "Grad. error", "Growth/step"):
        table.add_column(title, justify="left" if title == "Method" else "right")
    for row in rows:
        cells = ["does not fit"]
        if row["fits"]:
            error = row["gradient_error"]
            cells = [
                size(row["peak_bytes"]),
                f"{row['seconds']:.2f} s",
                "-" if error is None else f"{error:.0e}",
                size(row["growth_bytes_per_step"]),
            ]
        is_last_method = row["method"] == rows[-1]["method"]
        table.add_row(
            str(row["seq_len"]), TITLES[row["method"]], *cells, end_section=is_last_method
        )
    console = Console()
    console.print(table)
    console.print("The peak is MLX's, above the weights. The error is against no checkpointing.")
