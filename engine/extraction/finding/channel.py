"""One binder's channel: its drift and its mapping, as given, measured and checked."""

from dataclasses import dataclass, field

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.finding import binder
from spotfuse.extraction.finding.mapping import Mapping
from spotfuse.extraction.finding.spots import Sightings, resampled, sight
from spotfuse.extraction.finding.stage import Track, follow
from spotfuse.extraction.locations import Locations, View

PRECISE = 0.1  # pixels: a track with less error needs no help from another
# Pixels rms by which a list may be off, or its molecules drift, before anything is done about it.
LIST_SLACK, STILL = 0.7, 0.3
TARGETS, BINDER = "the targets", "the binder"
_MANY_SITES = 10


@dataclass
class Channel:
    view: View
    positions: np.ndarray  # (frame,): where its frames lie in its movie
    listed: bool  # the targets come from the user's list, and were not found
    wants_drift: bool  # to be measured: none was given, and it was not turned off
    split: np.ndarray | None  # (2, 2): the corners of the targets' part of a split view
    xy: np.ndarray = field(init=False)  # (target, 2): in the first frame, before mapping
    mapping: Mapping = field(
        default_factory=Mapping.affine
    )  # it has a source if it was not assumed
    measured: np.ndarray | None = None  # (frame, 2): the drift
    drift_source: str = ""
    seen: Sightings | None = None  # once the whole movie has been searched
    track: Track | None = None  # likewise

    @property
    def shifts(self) -> np.ndarray:
        if self.view.drift:
            return self.view.drift.during(self.positions)
        return np.zeros((len(self.positions), 2)) if self.measured is None else self.measured

    @property
    def path(self) -> np.ndarray:
        return self.shifts - self.shifts[0]

    def origins(self, listed: Locations, column: int) -> np.ndarray:
        """(aoi, 2): where a list's AOIs are when the shift is zero, before mapping."""
        xy, picked_at = listed.xy[:, column], listed.picked_at[:, column]
        if self.view.drift:
            return xy - self.view.drift.when_picked(picked_at)
        return xy - resampled(self.shifts, self.positions + 1, np.nan_to_num(picked_at))

    def take_list(self, listed: Locations, column: int) -> None:
        xy = (self.origins(listed, column) + self.shifts[0])[listed.on_target]
        self.xy = xy[abs(xy).max(1) < 4 * max(self.view.movie.shape)]

    def is_confirmed(self) -> bool:
        slack, movie = STILL if self.listed else STILL / 2, self.view.movie
        return binder.confirms(movie, self.positions, self.mapping(self.xy), self.path, slack)

    def search(self) -> None:
        self.seen = seen = sight(self.view.movie, self.positions)
        if self.split is not None:
            self.seen = seen.take(((seen.xy < self.split[0]) | (seen.xy > self.split[1])).any(1))
        self.track = follow(self.seen, len(self.positions))

    def _carried(self, track: Track, mapping: Mapping) -> np.ndarray:
        """The targets' drift, as this channel sees it."""
        middle = self.xy.mean(0)
        return mapping(middle + track.path) - mapping(middle)

    def follow_targets(self, track: Track) -> None:
        path = self._carried(track, self.mapping)
        if self.view.drift and self.mapping.source:
            binder.check_drift(self.view.drift.name, self.path, track._replace(path=path))
        elif self.wants_drift and self.drift_source != BINDER:
            self.measured, self.drift_source = path, TARGETS

    def follow_binder(self, best: Track, rival: Track | None, notes: list[str]) -> None:
        """`best` is of all binders' channels, and `rival` the targets', which is usually better."""
        if not self.track:
            return
        if self.view.drift:
            binder.check_drift(self.view.drift.name, self.path, self.track)
        track = self.track if self.track.error < PRECISE else best
        if not self.wants_drift or (rival and rival.error < max(track.error, PRECISE)):
            return
        if self.listed and not (track.moves and track.distance(0 * track.path) > STILL):
            return
        self.measured, self.drift_source = track.path * track.moves, BINDER
        if track.error > 3 * PRECISE and len(track.path) > 1:
            notes.append(f"too few molecules stay in {self.view.movie.name} to show its drift well")

    def _events(self, of_targets: Track | None) -> binder.Events:
        assert self.seen and self.track
        events = binder.map_events(self.seen, self.path, self.xy, self.mapping)
        if of_targets and self.drift_source == TARGETS:
            # Their view may be turned or mirrored, and then so is their drift.
            if not events.mapping:
                events = binder.map_events(self.seen, self.track.path, self.xy, self.mapping)
            if events.mapping:
                path = self._carried(of_targets, events.mapping)
                return binder.map_events(self.seen, path, self.xy, events.mapping)
        elif self.drift_source == BINDER and events.mapping:
            # Knowing the targets ties together events that are too few to stand out as sites.
            track = follow(self.seen, len(self.path), (self.path, events.mapping(self.xy)))
            self.measured = track.path * track.moves
            return binder.map_events(self.seen, self.path, self.xy, events.mapping)
        return events

    def map_to_events(self, of_targets: Track | None, notes: list[str]) -> None:
        """Find the mapping from the binder's events, or check the given one against them."""
        (found, recurring), name = self._events(of_targets), self.view.movie.name
        if self.mapping.source:
            if found:
                self.mapping = binder.reconcile(self.mapping, found, bool(of_targets), notes)
        elif found and self.listed:
            off = binder.distance(self.mapping, found)
            if off > binder.FAR:
                notes.append(
                    f"the events in {name} do not gather on the listed targets, but show their "
                    f"pattern {off:.0f} pixels away ({found}); is the list of this channel?"
                )
            elif off > binder.doubt(found) + (LIST_SLACK if self.measured is None else STILL):
                self.mapping = found
                notes.append(
                    f"the binder's events in {name} lie {off:.1f} pixels from the listed targets, "
                    "so the AOIs were mapped onto them; --mapping none prevents that"
                )
        elif found:
            self.mapping = found
        elif self.split is not None:
            raise InputError(
                f"no mapping fits: the events in the rest of {name} do not show the targets' "
                "pattern, so this split view needs --beads or --mapping"
            )
        elif not self.listed and recurring >= max(_MANY_SITES, len(self.xy) / 4):
            raise InputError(
                f"no mapping fits: the binder returns to {recurring} places in {name}, but they "
                "are not the targets' pattern. If the targets are of this field, give --beads or "
                "--mapping, or --mapping none if the channels need none"
            )
        elif not self.listed:
            notes.append(
                f"the events in {name} do not gather on the targets under any mapping, so the "
                "channels were taken to be aligned; if they may not be, give --beads or --mapping"
            )
