"""What every picture and page shares. The colours stay distinct under colour blindness."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

BOUND, NONSPECIFIC, MARK = "#08519c", "#8c8c8c", "#e69f00"
BOUND_RING, NEUTRAL = "#3f9bff", "#333333"  # the ring must show on black
GAP, NO_VALUE = "#ffffff", "#f3d9a4"
GREYS = ("#000000", "#ffffff")
RESIDUAL_COLOURS, RESIDUAL_LIMIT = ("#2166ac", "#f2f2f2", "#b2182b"), 5.0
LINE_COLOURS = (BOUND, "#d55e00", "#009e73", "#cc79a7", "#56b4e9", MARK, "#000000", NONSPECIFIC)
# Names come from users, so they must never be read as mathematics or TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def colour_map(colours: Sequence[str], missing: str) -> "Colormap":
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("", list(colours)).with_extremes(bad=missing)


def channel_label(name: object, word: str = "channel") -> str:
    """Such as "channel green", but just "channel0"."""
    return str(name) if str(name).lower().startswith("channel") else f"{word} {name}"


def css() -> str:
    return Path(__file__).with_name("page.css").read_text("utf-8")


def page(title: str, body: str) -> str:
    """A whole HTML page, which runs no script and loads nothing from the network."""
    shell = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return shell.substitute(title=escape(title), css=css(), body=body)
