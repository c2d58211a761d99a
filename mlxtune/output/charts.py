"""The look of all charts. They are drawn with Matplotlib, which takes a second to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY_BLUE = "#56b4e9"
GREY = "#666"

_STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": "#999",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "grid.color": "#eee",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "mlxtune",
    "text.parse_math": False,  # A dollar sign in a name stays one.
}


@contextmanager
def chart(x_label: str, width: float = 9, height: float = 3) -> Iterator[Axes]:
    """Yield the axes of a new chart. Save it before leaving, while the style holds."""
    with matplotlib.rc_context(_STYLE):
        axes = Figure((width, height), layout="constrained").subplots()
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(whole_ticks())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        yield axes


def whole_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10])


def in_bytes(axes: Axes) -> None:
    """Label the vertical axis in kB, MB or GB."""
    axes.yaxis.set_major_formatter(EngFormatter("B"))


def save(axes: Axes, target: Any, kind: str) -> None:
    """Write the chart to a path or a stream. `kind` is a file's suffix, without its dot."""
    figure = axes.get_figure(root=True)
    assert figure
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
    figure.savefig(target, format=kind, dpi=150, metadata=no_metadata)
