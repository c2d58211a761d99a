"""The report's charts. However long the run, each has a few hundred points."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from mlxtune import notices
from mlxtune.output import charts, sampler_kl
from mlxtune.output.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY_BLUE
from mlxtune.output.report.history import History
from mlxtune.text import one_line, printable

_POINTS = 400
_MOST_DOTS = 50
_MOST_METRICS = 24
_LEGEND_CHARACTERS = 112  # So many fit in a line of a legend.
_GRID = 90  # Of the scattered points, one is drawn for each cell of such a square.
_COLOURS = BLUE, ORANGE, GREEN, RED, PURPLE, GREY, SKY_BLUE, "black"
# In a run with rewards, the metrics that match the patterns of one title share a chart.
_SHARED_CHARTS = {
    "Each function's reward": ("rewards/*/mean",),
    "Standard deviation of the rewards": ("reward_std", "rewards/*/std"),
    "Turns and calls in an episode": ("turns", "calls"),
    "Shares": ("equal_share", "truncated_share", "failed_calls_share", "clipped_share"),
}


@dataclass(frozen=True)
class Plot:
    """A finished chart, for a page to show."""

    title: str
    caption: str
    svg: str


def of_learning(history: History) -> Iterator[Plot]:
    """Yield the charts of the loss, the metrics, the gradient norm and the learning rate."""
    if not history.done:
        return
    if not history.is_of_rewards:  # Their loss is near 0 however the run goes.
        caption = ""
        if history.done > _POINTS:
            caption = "A line is the mean of neighbouring iterations, and its band spans them all."
        yield _plot("Loss", partial(_loss, history), caption)
    yield from _of_metrics(history)
    caption = (
        "Before clipping. A spike is an odd batch, and a steady rise often precedes divergence."
    )
    yield _plot("Gradient norm", partial(_from_zero, history, "grad_norm"), caption, height=2)
    yield _plot("Learning rate", partial(_from_zero, history, "learning_rate"), height=2)


def of_memory(history: History) -> Iterator[Plot]:
    """Yield the charts of memory and speed."""
    if not history.done:
        return
    caption = (
        "The floor is the memory that MLX still holds between steps. If it climbs, something leaks."
    )
    yield _plot("Memory", partial(_memory, history), caption, height=3.8)
    caption = (
        "In a healthy run the points lie along one curve. If later points lie above earlier ones"
        " of the same length, memory leaks or the plan has changed."
    )
    yield _plot(
        "Peak against batch length",
        partial(_peaks, history),
        caption,
        height=3.8,
        x_label="Tokens in the longest row",
    )
    yield _plot("Speed", partial(_speed, history), "Trained tokens a second.", height=2)


def of_runs(runs: Mapping[str, History]) -> Iterator[Plot]:
    """Yield a chart for each figure, with a line for each run."""
    titles = {
        "validation_loss": "Validation loss",
        "loss": "Training loss",
        "grad_norm": "Gradient norm",
        "learning_rate": "Learning rate",
        "peak_bytes": "MLX's peak",
    }
    for name, title in titles.items():
        yield _plot(title, partial(_side_by_side, runs, name), height=3.4)


def _of_metrics(history: History) -> Iterator[Plot]:
    """Yield the charts of the objective's metrics and of logged ones, with the rewards first."""
    names = sorted(history.metrics, key=lambda name: (name != "reward", not name.endswith("/mean")))
    if len(names) > _MOST_METRICS:
        notices.warn(
            "too-many-metrics", f"The report draws only the first {_MOST_METRICS} metrics."
        )
    by_shared_title: dict[str, list[str]] = {}
    for name in names[:_MOST_METRICS]:
        title = _shared_title(name) if history.is_of_rewards else None
        by_shared_title.setdefault(title or name, []).append(name)

    for title, (name, *others) in by_shared_title.items():
        if others:
            caption = "Large dots are validations." if history.of("validation") else ""
            yield _plot(title, partial(_metrics_together, history, [name, *others]), caption)
        elif name == sampler_kl.FIGURE:
            caption = f"How far training's probabilities are from sampling's. {sampler_kl.USUAL}"
            yield _plot("Sampler KL", partial(_sampler_kl, history), caption, height=2)
        else:
            yield _plot(name.replace("_", " ").capitalize(), partial(_metric, history, name))


def _shared_title(metric: str) -> str | None:
    for title, patterns in _SHARED_CHARTS.items():
        if any(fnmatchcase(metric, pattern) for pattern in patterns):
            return title
    return None


def _plot(
    title: str,
    draw: Callable[[Axes], None],
    caption: str = "",
    height: float = 3,
    x_label: str = "Iteration",
) -> Plot:
    svg = io.StringIO()
    with charts.chart(x_label, height=height) as axes:
        draw(axes)
        _, labels = axes.get_legend_handles_labels()
        if len(labels) > 1:
            entry_characters = 6 + max(map(len, labels))
            columns = max(1, min(7, _LEGEND_CHARACTERS // entry_characters))
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, columnspacing=1.2)
        charts.save(axes, svg, "svg")
    text = svg.getvalue()
    return Plot(title, caption, text[text.index("<svg") :])  # Without the header of an XML file.


def _loss(history: History, axes: Axes) -> None:
    _series(axes, history.steps["iter"], history.steps["loss"], BLUE, "training")
    _validations(axes, history.column("validation", "iter"), history.column("validation", "loss"))
    _mark_resumes(axes, history)


def _metric(history: History, name: str, axes: Axes) -> None:
    for kind, colour, label in (("step", BLUE, "training"), ("log", GREEN, "logged")):
        iters, values = _points(history, name, kind)
        _series(axes, iters, values, colour, label)
    iters, values = _points(history, name, "validation")
    _validations(axes, iters, values)
    _mark_resumes(axes, history)


def _sampler_kl(history: History, axes: Axes) -> None:
    _metric(history, sampler_kl.FIGURE, axes)
    axes.yaxis.set_major_formatter("{x:.2g}")
    axes.set_ylim(bottom=0)


def _metrics_together(history: History, names: Sequence[str], axes: Axes) -> None:
    """Draw each metric in a colour of its own, as a line in training and dots in validation."""
    for name, colour in zip(names, cycle(_COLOURS), strict=False):
        for kind in ("step", "log"):
            iters, values = _points(history, name, kind)
            _series(axes, iters, values, colour, printable(one_line(name, 50)))
        iters, values = _points(history, name, "validation")
        stride = 1 + len(iters) // _MOST_DOTS
        axes.plot(iters[::stride], values[::stride], "o", color=colour, markersize=5)
    if all(name.endswith("_share") for name in names):
        axes.yaxis.set_major_formatter("{x:.0%}")
    _mark_resumes(axes, history)


def _points(history: History, metric: str, kind: str) -> np.ndarray:
    """Return the iterations and the values that a metric has in one kind of event."""
    return np.array(history.metrics[metric][kind], float).reshape(-1, 2).T


def _validations(axes: Axes, iters: np.ndarray, values: np.ndarray) -> None:
    if len(iters):
        marker = "o" if len(iters) < 100 else ""
        axes.plot(iters, values, color=ORANGE, marker=marker, markersize=4, label="validation")


def _memory(history: History, axes: Axes) -> None:
    lines = {"process": PURPLE, "peak": BLUE, "active": GREEN, "cache": ORANGE}
    for name, colour in lines.items():
        label = "floor" if name == "active" else name
        _series(axes, history.steps["iter"], history.steps[f"{name}_bytes"], colour, label)
    if history.of("plan"):
        budgets = history.column("plan", "budget_bytes")
        # The last budget holds until the end of the run.
        iters = np.append(history.column("plan", "iter"), history.done)
        levels = np.append(budgets, budgets[-1])
        axes.step(iters, levels, where="post", color="black", linewidth=1, label="budget")
        # A budget far above the run would flatten all else, but it has to be seen.
        if budgets[-1] > 4 * np.fmax.reduce(history.steps["process_bytes"]):
            axes.set_yscale("log")
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)
    charts.in_bytes(axes)
    _mark(axes, [alarm["iter"] for alarm in history.standing_alarms()], RED, "alarm")
    _mark_resumes(axes, history)


def _peaks(history: History, axes: Axes) -> None:
    points = np.stack([history.steps[name] for name in ("seq_len", "peak_bytes", "iter")], axis=1)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points):
        lengths, peaks, iters = points[_last_in_each_cell(points[:, :2])].T
        dots = axes.scatter(lengths, peaks, s=14, c=iters, linewidths=0, vmin=0, vmax=history.done)
        axes.figure.colorbar(dots, label="Iteration", format="{x:,.0f}", ticks=charts.whole_ticks())
    charts.in_bytes(axes)


def _last_in_each_cell(points: np.ndarray) -> np.ndarray:
    """Lay a grid over points in a plane, and return the index of the last one in each cell."""
    cells = _GRID * (points - points.min(axis=0)) // (np.ptp(points, axis=0) + 1)
    cell_numbers = cells[:, 0] * _GRID + cells[:, 1]
    _, from_the_end = np.unique(cell_numbers[::-1], return_index=True)
    return np.sort(len(points) - 1 - from_the_end)


def _side_by_side(runs: Mapping[str, History], name: str, axes: Axes) -> None:
    """Draw a line for each run. `name` is `validation_loss`, or a column of the steps."""
    for (run, history), colour in zip(runs.items(), cycle(_COLOURS), strict=False):
        label = " " + printable(one_line(run, -50))  # A legend hides labels that start with "_".
        if name == "validation_loss":
            iters = history.column("validation", "iter")
            values = history.column("validation", "loss")
        else:
            iters, values = history.steps["iter"], history.steps[name]
        _series(axes, iters, values, colour, label)
    lowest, highest = axes.dataLim.y0, axes.dataLim.y1
    if name == "peak_bytes":
        charts.in_bytes(axes)
    elif name != "learning_rate" and lowest > 0 and highest > 20 * lowest:
        axes.set_yscale("log")  # One run that diverges would flatten all others.
        axes.yaxis.set_major_formatter("{x:g}")


def _from_zero(history: History, name: str, axes: Axes) -> None:
    _series(axes, history.steps["iter"], history.steps[name], BLUE)
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.set_ylim(bottom=0)


def _speed(history: History, axes: Axes) -> None:
    seconds = history.steps["seconds"]
    speeds = history.steps["tokens"] / np.where(seconds > 0, seconds, np.nan)
    _series(axes, history.steps["iter"], speeds, BLUE)
    axes.set_ylim(bottom=0)


def _series(
    axes: Axes, iters: np.ndarray, values: np.ndarray, colour: str, label: str = ""
) -> None:
    """Draw a line through the means of neighbouring iterations, in a band that loses no spike."""
    known = np.isfinite(values)
    iters, values = iters[known], values[known]
    if not len(values):
        return
    starts = np.arange(0, len(values), math.ceil(len(values) / _POINTS))
    counts = np.diff(starts, append=len(values))
    middles = np.add.reduceat(iters, starts) / counts
    means = np.add.reduceat(values, starts) / counts
    if len(starts) < len(values):
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        axes.fill_between(middles, low, high, color=colour, alpha=0.25, linewidth=0.6)
    axes.plot(middles, means, color=colour, marker="." if len(values) < 30 else "", label=label)


def _mark_resumes(axes: Axes, history: History) -> None:
    _mark(axes, [start["iter"] for start in history.of("start")[1:]], GREY, "resumed")


def _mark(axes: Axes, iters: list[int], colour: str, label: str) -> None:
    """Draw a dashed vertical line at each of these iterations."""
    if iters:
        place = axes.get_xaxis_transform()
        axes.vlines(iters, 0, 1, colour, "dashed", label=label, transform=place, linewidth=1)
