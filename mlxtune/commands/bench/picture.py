"""Draw a step's memory against its length, for each method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxtune.atomic import replacing
from mlxtune.output import charts

_COLOURS = {
    "plain": charts.GREY,
    "mlx-lm": charts.RED,
    "mlx-lm-linear": charts.ORANGE,
    "mlxtune-keep": charts.PURPLE,
    "mlxtune": charts.BLUE,
    "mlxtune-disk": charts.GREEN,
}


def draw(rows: Sequence[dict[str, Any]], labels: Mapping[str, str], title: str, path: Path) -> None:
    """Write a chart with a line for each method in `labels`, in the format of the path's suffix."""
    with charts.chart("Tokens in a row", 8, 4) as axes, replacing(path) as partial:
        for method, label in labels.items():
            fitting = [row for row in rows if row["method"] == method and row["fits"]]
            if not fitting:
                continue
            lengths = [row["seq_len"] for row in fitting]
            peaks = [row["peak_bytes"] for row in fitting]
            axes.plot(lengths, peaks, marker="o", markersize=4, color=_COLOURS[method], label=label)
        axes.set(title=title, ylabel="A step's peak, above the weights")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        charts.in_bytes(axes)
        if axes.lines:
            axes.legend()
        charts.save(axes, partial, path.suffix[1:].lower())
