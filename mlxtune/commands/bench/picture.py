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


def draw(rows: Sequence[dict[str, Any]], titles: Mapping[str, str], title: str, path: Path) -> None:
    with charts.chart("Tokens in a row", 8, 4) as axes, replacing(path) as partial:
        for method, label in titles.items():
            if fitting := [row for row in rows if row["method"] == method and row["fits"]]:
                line = ([row[key] for row in fitting] for key in ("seq_len", "peak_bytes"))
                axes.plot(*line, marker="o", markersize=4, color=_COLOURS[method], label=label)
        axes.set(title=title, ylabel="A step's peak, above the weights")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        charts.in_bytes(axes)
        if axes.lines:
            axes.legend()
        charts.save(axes, partial, path.suffix[1:].lower())
