"""The report's charts. However long the run, each has a few hundred points."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes

from mlxtune.output import charts
from mlxtune.output.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from mlxtune.output.report.history import History
from mlxtune.text import one_line, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

_POINTS, _MOST_METRICS, _LEGEND_WIDTH = 400, 24, 112
_GRID = 90  # Of the scattered points, one is drawn for each cell of such a square.


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: str


def of_learning(history: History) -> Iterator[Plot]:
    if not history.done:
        return
    draw = partial(_plot, history)
    bands = "A line is the mean of neighbouring iterations, and its band spans them all."
    if not history.is_of_rewards:  # Their loss is near 0 however the run goes.
        yield draw("Loss", bands * (history.done > _POINTS), _loss)
    for name in sorted(history.metrics, key="reward".__ne__)[:_MOST_METRICS]:
        yield draw(name.replace("_", " ").capitalize(), "", partial(_metric, name))
    if len(history.metrics) > _MOST_METRICS:
        log.warning("The report draws only the first %d metrics.", _MOST_METRICS)
    caption = (
        "Before clipping. A spike is an odd batch, and a steady rise often precedes divergence."
    )
    yield draw("Gradient norm", caption, partial(_from_zero, "grad_norm"), 2)
    yield draw("Learning rate", "", partial(_from_zero, "learning_rate"), 2)


def of_memory(history: History) -> Iterator[Plot]:
    if not history.done:
        return
    draw = partial(_plot, history)
    caption = (
        "The floor is the memory that MLX still holds between steps. If it climbs, something leaks."
    )
    yield draw("Memory", caption, _memory, 3.8)
    caption = (
        "In a healthy run the points lie along one curve. If later points lie above earlier ones"
        " of the same length, memory leaks or the plan has changed."
    )
    yield draw("Peak against batch length", caption, _peaks, 3.8, "Tokens in the longest row")
    yield draw("Speed", "Trained tokens a second.", _speed, 2)


def of_runs(runs: Mapping[str, History]) -> Iterator[Plot]:
    """A chart for each figure, with a line for each run."""
    titles = {
        "loss": "Training loss",
        "grad_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    }
    for name, title in {"": "Validation loss", **titles, "peak_bytes": "MLX's peak"}.items():
        yield _plot(runs, title, "", partial(_side_by_side, name), 3.4)


def _plot(
    subject: T,
    title: str,
    caption: str,
    draw: Callable[[Axes, T], None],
    height: float = 3,
    x_label: str = "Iteration",
) -> Plot:
    with charts.chart(x_label, height=height) as axes:
        draw(axes, subject)
        if len(labels := axes.get_legend_handles_labels()[1]) > 1:
            columns = max(1, min(7, _LEGEND_WIDTH // (6 + max(map(len, labels)))))
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, columnspacing=1.2)
        charts.save(axes, text := io.StringIO(), "svg")
    return Plot(title, caption, "<svg" + text.getvalue().partition("<svg")[2])


def _loss(axes: Axes, history: History) -> None:
    _series(axes, history.steps["iter"], history.steps["loss"], BLUE, "training")
    _validations(axes, history, *(history.column("validation", key) for key in ("iter", "loss")))


def _metric(name: str, axes: Axes, history: History) -> None:
    def columns(kind: str) -> tuple[np.ndarray, np.ndarray]:
        iters, values = np.array(history.metrics[name][kind], float).reshape(-1, 2).T
        return iters, values

    _series(axes, *columns("step"), colour=BLUE, label="training")
    _series(axes, *columns("log"), colour=GREEN, label="logged")
    _validations(axes, history, *columns("validation"))


def _validations(axes: Axes, history: History, iters: np.ndarray, values: np.ndarray) -> None:
    if len(iters):
        marker = "o" if len(iters) < 100 else ""
        axes.plot(iters, values, color=ORANGE, marker=marker, markersize=4, label="validation")
    _mark(axes, [start["iter"] for start in history.of("start")[1:]], GREY, "resumed")


def _memory(axes: Axes, history: History) -> None:
    lines = {"process": PURPLE, "peak": BLUE, "active": GREEN, "cache": ORANGE}
    for name, colour in lines.items():
        label = "floor" if name == "active" else name
        _series(axes, history.steps["iter"], history.steps[f"{name}_bytes"], colour, label)
    if history.of("plan"):
        iters, budgets = (history.column("plan", key) for key in ("iter", "budget_bytes"))
        line = [*iters, history.done], [*budgets, budgets[-1]]
        axes.step(*line, where="post", color="black", linewidth=1, label="budget")
        # A budget far above the run would flatten all else, but it has to be seen.
        if budgets[-1] > 4 * np.fmax.reduce(history.steps["process_bytes"]):
            axes.set_yscale("log")
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)
    charts.in_bytes(axes)
    _mark(axes, [alarm["iter"] for alarm in history.standing_alarms()], RED, "alarm")
    _mark(axes, [start["iter"] for start in history.of("start")[1:]], GREY, "resumed")


def _peaks(axes: Axes, history: History) -> None:
    points = np.stack([history.steps[name] for name in ("seq_len", "peak_bytes", "iter")], axis=1)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points):
        cells = _GRID * (points[:, :2] - points[:, :2].min(0)) // (np.ptp(points[:, :2], 0) + 1)
        latest = np.unique((cells @ [_GRID, 1])[::-1], return_index=True)[1]
        lengths, peaks, iters = points[np.sort(len(points) - 1 - latest)].T
        dots = axes.scatter(lengths, peaks, 14, iters, linewidths=0, vmin=0, vmax=history.done)
        axes.figure.colorbar(dots, label="Iteration", format="{x:,.0f}", ticks=charts.whole_ticks())
    charts.in_bytes(axes)


def _side_by_side(name: str, axes: Axes, runs: Mapping[str, History]) -> None:
    """`name` is a column of the steps. Without one, it draws the validation loss."""
    colours = cycle([BLUE, ORANGE, GREEN, RED, PURPLE, GREY, "#56b4e9", "black"])
    for (run, history), colour in zip(runs.items(), colours, strict=False):
        label = " " + printable(one_line(run, -50))  # A legend hides labels that start with "_".
        if name:
            _series(axes, history.steps["iter"], history.steps[name], colour, label)
        else:
            iters, losses = (history.column("validation", key) for key in ("iter", "loss"))
            _series(axes, iters, losses, colour, label)
    if name == "peak_bytes":
        charts.in_bytes(axes)
    elif name != "learning_rate" and axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")  # One run that diverges would flatten all others.
        axes.yaxis.set_major_formatter("{x:g}")


def _from_zero(name: str, axes: Axes, history: History) -> None:
    _series(axes, history.steps["iter"], history.steps[name], BLUE)
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.set_ylim(bottom=0)


def _speed(axes: Axes, history: History) -> None:
    seconds = history.steps["seconds"]
    _series(
        axes,
        history.steps["iter"],
        history.steps["tokens"] / np.where(seconds > 0, seconds, np.nan),
        BLUE,
    )
    axes.set_ylim(bottom=0)


def _series(
    axes: Axes, iters: np.ndarray, values: np.ndarray, colour: str, label: str = ""
) -> None:
    """A line through the means of neighbouring iterations, in a band that loses no spike."""
    known = np.isfinite(values)
    iters, values = iters[known], values[known]
    if not len(values):
        return
    starts = np.arange(0, len(values), -(-len(values) // _POINTS))
    counts = np.diff(starts, append=len(values))
    middles, means = (np.add.reduceat(column, starts) / counts for column in (iters, values))
    if len(starts) < len(values):
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        axes.fill_between(middles, low, high, color=colour, alpha=0.25, linewidth=0.6)
    axes.plot(middles, means, color=colour, marker="." if len(values) < 30 else "", label=label)


def _mark(axes: Axes, iters: list[int], colour: str, label: str) -> None:
    if iters:
        place = axes.get_xaxis_transform()
        axes.vlines(iters, 0, 1, colour, "dashed", label=label, transform=place, linewidth=1)
