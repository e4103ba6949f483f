"""Whole TIRF movies with known truth, drawn from physics and not from a model that is fitted.

x is the column and y the row, from 0, with pixel centres on the integers. Times are in frames, and
the exposure fills the frame.
"""

from spotfuse.data.microscope.filming import Film, film
from spotfuse.data.microscope.scenes import SCENES, Scene

__all__ = ["SCENES", "Film", "Scene", "film"]
