"""From a movie to a data set, and each step of finding the AOIs by itself."""

from spotfuse.extraction.api import ExtractionWarning, extract
from spotfuse.extraction.finding.mapping import Mapping
from spotfuse.extraction.finding.steps import find_drift, find_mapping, find_targets, place_controls
from spotfuse.extraction.finding.targets import Targets

__all__ = [
    "ExtractionWarning",
    "Mapping",
    "Targets",
    "extract",
    "find_drift",
    "find_mapping",
    "find_targets",
    "place_controls",
]
