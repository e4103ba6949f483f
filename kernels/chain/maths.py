"""The forward-backward recursion, with one record of frames in each lane.

The hidden state is a pair: one of the chain's states, and the place of a nonspecific spot, which
is 0 for none or else a cell. In each frame the spot first stays or leaves, and a place left free
may be taken. The chain then follows an edge, which says which kind of evidence the frame gives.
"""

from collections.abc import Sequence
from typing import NamedTuple

from spotfuse.kernels.compiler import Array, Buffer, Cell, Lanes, Number, constant, loop


class Edge(NamedTuple):
    source: int
    shows: int  # the kind of evidence
    to: int


class Lingering(NamedTuple):
    """Chances in one step: of staying, and for a free place of an arrival in each kind of cell."""

    stay: Lanes
    inner: Lanes  # each inner cell
    outer: Lanes
    arrive: Lanes  # any cell


def _total(values: Sequence[Number]) -> Lanes:
    return constant(sum(values))


class Recursion:
    """The buffers are `forward_backward`'s, with the records last."""

    def __init__(
        self,
        evidence: Buffer,
        transition: Buffer,
        kind: Buffer,
        lingering: Buffer | None,
        is_inner: Buffer | None,
        belief: Buffer,
        scale: Buffer,
        frames: Lanes,
        edges: Sequence[Edge],
        cells: int,
        floor: float,
    ) -> None:
        self.evidence, self.transition, self.kind = evidence, transition, kind
        self.lingering, self.is_inner, self.belief, self.scale = lingering, is_inner, belief, scale
        self.frames, self.edges, self.cells, self.floor = frames, edges, cells, floor
        self.states = range(1 + max(edge.to for edge in edges))
        self.carried = Array(1 + cells, len(self.states))  # the message, by place and state

    def _step(self, frame: Lanes) -> tuple[list[Lanes], Lingering]:
        kind, edges = self.kind.at(frame), len(self.edges)
        chances = [self.transition.load(kind * edges + e) for e in range(edges)]
        if self.lingering is None:
            return chances, Lingering(*[constant(0.0)] * 4)
        return chances, Lingering(*(self.lingering.load(kind * 4 + i) for i in range(4)))

    def _shown(self, frame: Lanes, place: Lanes) -> list[Lanes]:
        kinds = range(1 + max(edge.shows for edge in self.edges))
        columns = ((place + shows * (1 + self.cells)) * self.frames + frame for shows in kinds)
        return [self.evidence.load(column) for column in columns]

    def _columns(self, frame: Lanes, place: Lanes) -> list[Lanes]:
        first = (frame * (1 + self.cells) + place) * len(self.states)
        return [first + state for state in self.states]

    def _arrival(self, spot: Lingering, cell: Lanes) -> tuple[Lanes, Lanes]:
        """Its chance in this cell, and 1 if the cell is an inner one."""
        assert self.is_inner
        inner = self.is_inner.at(cell)
        return spot.outer + inner * (spot.inner - spot.outer), inner

    def _advance(
        self, frame: Lanes, place: Lanes, before: list[Lanes], chances: list[Lanes]
    ) -> list[Lanes]:
        for column, value in zip(self._columns(frame, place), before, strict=True):
            self.belief.store(column, value)
        moved: dict[tuple[int, int], Number] = {}
        for (source, shows, to), chance in zip(self.edges, chances, strict=True):
            moved[to, shows] = moved.get((to, shows), 0) + before[source] * chance
        shown = self._shown(frame, place)
        return [
            _total([value * shown[shows] for (to, shows), value in moved.items() if to == state])
            for state in self.states
        ]

    def forward(self) -> None:
        """`belief` gets each frame's state before its edge, and `scale` its likelihood."""
        empty = [Cell(float(state == 0)) for state in self.states]
        taken, rescale, none = [Cell() for _ in self.states], Cell(1.0), constant(0, "word")
        for cell in loop(self.cells) if self.cells else ():
            self.carried[cell + 1] = [0.0] * len(self.states)
        for frame in loop(self.frames):
            (chances, spot), factor = self._step(frame), rescale.value
            free = [
                (each.value + (1.0 - spot.stay) * held.value) * factor + self.floor
                for each, held in zip(empty, taken, strict=True)
            ]
            after = self._advance(
                frame, none, [each * (1.0 - spot.arrive) for each in free], chances
            )
            for each, held, value in zip(empty, taken, after, strict=True):
                each.value, held.value = value, 0.0
            for cell in loop(self.cells) if self.cells else ():
                arrival, kept = self._arrival(spot, cell)[0], spot.stay * factor
                pairs = zip(self.carried[cell + 1], free, strict=True)
                before = [value * kept + each * arrival for value, each in pairs]
                self.carried[cell + 1] = after = self._advance(frame, cell + 1, before, chances)
                for held, value in zip(taken, after, strict=True):
                    held.value += value
            total = _total([each.value for each in (*empty, *taken)])
            self.scale.store(frame, total)
            rescale.value = 1.0 / total
        for column, each in zip(self._columns(self.frames, none), empty, strict=True):
            self.belief.store(column, each.value * rescale.value)

    def _retreat(
        self, frame: Lanes, place: Lanes, after: list[Lanes], chances: list[Lanes]
    ) -> tuple[list[Lanes], list[Lanes], Lanes]:
        """The message to the states before the edge, each edge's slope, and the place's chance."""
        before, shown = (
            [*map(self.belief.load, self._columns(frame, place))],
            self._shown(frame, place),
        )
        ahead = [shown[edge.shows] * after[edge.to] for edge in self.edges]
        terms = list(zip(self.edges, chances, ahead, strict=True))
        message = [
            _total([chance * value for edge, chance, value in terms if edge.source == state])
            for state in self.states
        ]
        here = _total([a * b for a, b in zip(before, message, strict=True)])
        return message, [before[edge.source] * value for edge, _, value in terms], here

    def backward(
        self,
        slopes: Buffer | None,
        groups: Sequence[int],
        moves: Buffer | None,
        spots: Buffer | None,
    ) -> None:
        free, stay = [Cell(1.0) for _ in self.states], Cell()  # of the next frame
        for turn in loop(self.frames):
            frame = self.frames - 1 - turn
            (chances, spot), factor = self._step(frame), 1.0 / self.scale.load(frame)
            ahead, kept = [each.value * factor for each in free], stay.value
            message, alone, _ = self._retreat(frame, constant(0, "word"), ahead, chances)
            by_edge, born = [Cell(each) for each in alone], [Cell() for _ in self.states]
            inner = Cell()
            for cell in loop(self.cells) if self.cells else ():
                pairs = zip(self.carried[cell + 1], ahead, strict=True)
                after = [value * (kept * factor) + each * (1.0 - kept) for value, each in pairs]
                self.carried[cell + 1], found, here = held = self._retreat(
                    frame, cell + 1, after, chances
                )
                arrival, is_inner = self._arrival(spot, cell)
                inner.value += here * is_inner
                for total, value in zip(by_edge, found, strict=True):
                    total.value += value
                for total, value in zip(born, held[0], strict=True):
                    total.value += value * arrival
            for each, value, total in zip(free, message, born, strict=True):
                each.value = value * (1.0 - spot.arrive) + total.value + self.floor
            stay.value = spot.stay

            found = [total.value for total in by_edge]
            for e, value in enumerate(found if slopes else ()):
                assert slopes
                column = self.kind.at(frame) * len(self.edges) + e
                slopes.store(column, slopes.load(column) + value)
            if moves:
                self._store_sums(moves, frame, groups, found, chances)
            if spots:
                kinds = self._store_sums(
                    spots, frame, [e.shows for e in self.edges], alone, chances
                )
                empty = [*map(self.belief.load, self._columns(frame, constant(0, "word")))]
                arrived = _total([a * b.value for a, b in zip(empty, born, strict=True)])
                spots.store(self.frames * kinds + frame, inner.value)
                spots.store(self.frames * (kinds + 1) + frame, arrived / (1.0 - spot.arrive))

    def _store_sums(
        self,
        sums: Buffer,
        frame: Lanes,
        groups: Sequence[int],
        slopes: list[Lanes],
        chances: list[Lanes],
    ) -> int:
        """An edge's posterior is its slope times its chance."""
        terms = list(zip(groups, slopes, chances, strict=True))
        for group in range(1 + max(groups)):
            total = _total([slope * chance for each, slope, chance in terms if each == group])
            sums.store(self.frames * group + frame, total)
        return 1 + max(groups)
