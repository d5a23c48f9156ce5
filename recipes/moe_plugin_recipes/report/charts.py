"""How the page's charts look, and how one becomes an image. Run names stay in the page, where any script renders."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

COLOURS = (
    *("#0b6fb8", "#d9590b", "#12926b", "#b0449a", "#c79a00"),
    *("#4aa8d8", "#7a4fc9", "#8c5a3c", "#c4273b", "#5b6470"),
)
LINES: tuple[Literal["-", "--", ":"], ...] = ("-", "--", ":")
GREY = "#5b6470"
WIDTH = 11.5  # inches
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
    "text.parse_math": False,  # A layer's name may hold dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "moe-plugin",
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab1bb",
    "axes.labelcolor": GREY,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "grid.color": "#e7eaee",
    "legend.edgecolor": "none",
    "legend.framealpha": 0.7,
    "legend.fontsize": 8,
    "lines.linewidth": 1.4,
}


@dataclass(frozen=True)
class Chart:
    source: str  # a data URI
    caption: str


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        yield


def grid(
    panels: int,
    columns: int = 3,
    height: float = 1.8,
    *,
    left: float = 0.7,
    between: float = 0.7,
    right: float = 0.2,
    below: float = 0.8,
    shared: bool = False,
) -> tuple[Figure, list[Axes]]:
    """A panel's `height` and the margins are in inches. They are fixed, since fitting them triples the drawing time."""
    rows, top, bottom = math.ceil(panels / columns), 0.3, 0.5
    whole, width = top + rows * height + (rows - 1) * below + bottom, WIDTH - left - right - (columns - 1) * between
    figure = Figure((WIDTH, whole))
    figure.subplots_adjust(
        left / WIDTH, bottom / whole, 1 - right / WIDTH, 1 - top / whole, between * columns / width, below / height
    )
    axes = list(figure.subplots(rows, columns, squeeze=False, sharex=shared, sharey=shared).flat)
    for spare in axes[panels:]:
        spare.remove()
    return figure, axes[:panels]


def colour_bar(image: ScalarMappable, axes: Axes) -> Colorbar:
    """In the margin to the right of `axes`."""
    figure, box = axes.figure, axes.get_position()
    return figure.colorbar(image, cax=figure.add_axes((box.x1 + 0.1 / WIDTH, box.y0, 0.11 / WIDTH, box.height)))


def finish(figure: Figure, caption: str) -> Chart:
    image = io.BytesIO()
    figure.savefig(image, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return Chart("data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode(), caption)


def line(axes: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """Joins the measured points, since times are sampled in only some intervals."""
    measured = np.isfinite(y)
    axes.plot(x[measured], y[measured], marker="o" if measured.sum() <= 16 else "", markersize=3, **style)


def over_steps(axes: Axes, title: str, lines: bool = True) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(lines)


def in_percent(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def whole_numbers(axis: Any, most: int = 8) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))


def name_layers(axes: Axes, names: Sequence[str], most: int = 6) -> None:
    rows = range(0, len(names), math.ceil(len(names) / most))
    axes.set_yticks(rows, [label(names[row]) for row in rows])


def label(name: str, most: int = 18) -> str:
    """A layer's name, short and fit for XML."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= most else "…" + name[1 - most :]


def heat_map(axes: Axes, values: np.ndarray, colours: str, **scale: Any) -> ScalarMappable:
    palette = matplotlib.colormaps[colours].with_extremes(bad="#d5d9df")
    return axes.imshow(values, palette, aspect="auto", interpolation="nearest", **scale)


def load_map(axes: Axes, load: np.ndarray, **place: Any) -> ScalarMappable:
    """On one scale everywhere, so that runs and times compare by eye."""
    return heat_map(axes, np.log2(np.maximum(load, 2**-4)), "RdBu_r", vmin=-3, vmax=3, **place)


def load_bar(image: ScalarMappable, axes: Axes) -> None:
    colour_bar(image, axes).set_ticks(list(range(-3, 4)), labels=["≤⅛×", "¼×", "½×", "mean", "2×", "4×", "≥8×"])
