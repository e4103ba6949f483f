"""Data sets: their checks, the screen for bad pixels, and simulation."""

from spotfuse.data.dataset import Dataset, fingerprint
from spotfuse.data.screening import check_offset, screen
from spotfuse.data.simulation import camera_offset, simulate

__all__ = ["Dataset", "camera_offset", "check_offset", "fingerprint", "screen", "simulate"]
