"""What every picture shares. The colours stay distinct under colour blindness."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
