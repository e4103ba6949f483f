"""Values that record the arithmetic done on them.

Python's own loops and branches run while recording, so they unroll. `loop` and `when` run on the
device, and only a `Cell` carries a value out of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["float", "word", "bool"]  # float32, uint32 and a flag
EFFECTS = {"store", "assign", "loop", "when", "end"}
NEVER_SHARED = EFFECTS | {"cell", "read", "load", "settle"}  # it matters when these run


class Step(NamedTuple):
    op: str
    kind: Kind
    inputs: tuple[int, ...]  # positions of earlier steps
    detail: Any = None  # a constant's value, a buffer's slot, a column


@dataclass
class Recording:
    has_special_units: bool  # GPUs compute exp2 and log2 in hardware
    steps: list[Step] = field(default_factory=list)
    most_registers: int | None = None  # of a GPU thread; None leaves it to the assembler
    _in_reach: list[dict[Step, int]] = field(default_factory=lambda: [{}])  # by open block

    def add(self, step: Step) -> int:
        """The step's position: an earlier one's, if that has the same value and is in reach."""
        for block in self._in_reach:
            if step in block:
                return block[step]
        if step.op not in NEVER_SHARED:
            self._in_reach[-1][step] = len(self.steps)
        elif step.op in ("loop", "when"):
            self._in_reach.append({})
        elif step.op == "end":
            self._in_reach.pop()
        self.steps.append(step)
        return len(self.steps) - 1

    def live_steps(self) -> list[tuple[int, Step]]:
        """The steps that reach an effect, with their positions."""
        needed: set[int] = set()
        for position, step in reversed(list(enumerate(self.steps))):
            if step.op in EFFECTS or position in needed:
                needed.update((position, *step.inputs))
        return [(position, self.steps[position]) for position in sorted(needed)]


ACTIVE: ContextVar[Recording] = ContextVar("recording")


def has_special_units() -> bool:
    return ACTIVE.get().has_special_units


def limit_registers(count: int) -> None:
    ACTIVE.get().most_registers = count


def record(op: str, kind: Kind, *inputs: "Lanes", detail: Any = None) -> "Lanes":
    step = Step(op, kind, tuple(value.position for value in inputs), detail)
    return Lanes(ACTIVE.get().add(step), kind)


def constant(value: "Number", kind: Kind = "float") -> "Lanes":
    if isinstance(value, Lanes):
        return value
    return record("constant", kind, detail=float(value) if kind == "float" else int(value))


def _binary(
    op: str, *, neutral: int | None = None, swap: bool = False, flag: bool = False
) -> Callable[["Lanes", "Number"], "Lanes"]:
    def method(self: "Lanes", other: "Number") -> "Lanes":
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        if other == neutral:
            return self
        pair = (self, constant(other, self.kind))
        return record(op, "bool" if flag else self.kind, *(pair[::-1] if swap else pair))

    return method


class Lanes:
    """One number for each image in flight."""

    def __init__(self, position: int, kind: Kind) -> None:
        self.position, self.kind = position, kind

    __add__ = __radd__ = _binary("add", neutral=0)
    __mul__ = __rmul__ = _binary("mul", neutral=1)
    __sub__, __rsub__ = _binary("sub", neutral=0), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("less", flag=True), _binary("less", swap=True, flag=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")

    def __neg__(self) -> "Lanes":
        return record("negate", "float", self)

    def __abs__(self) -> "Lanes":
        return record("abs", "float", self)

    def __invert__(self) -> "Lanes":
        return record("not", "bool", self)

    def __bool__(self) -> bool:
        raise TypeError("a lane's value is unknown while recording: use `where` or `when`")

    def sqrt(self) -> "Lanes":
        return record("sqrt", "float", self)

    def ceil(self) -> "Lanes":
        return record("ceil", "float", self)

    def to(self, kind: Kind) -> "Lanes":
        """Convert between a float and a word, read as a signed integer."""
        return record("convert", kind, self)

    def view(self, kind: Kind) -> "Lanes":
        """The same bits as another kind."""
        return record("view", kind, self)


Number = Lanes | float


def where(flag: Lanes, chosen: Number, other: Number) -> Lanes:
    """Between floats."""
    return record("where", "float", flag, constant(chosen), constant(other))


def maximum(value: Lanes, floor: Number) -> Lanes:
    """NaN in `value` stays NaN."""
    return record("maximum", "float", value, constant(floor))


def minimum(value: Lanes, ceiling: Number) -> Lanes:
    """NaN in `value` stays NaN."""
    return record("minimum", "float", value, constant(ceiling))


def any_lane(flag: Lanes) -> Lanes:
    """Whether the flag is set for any image of the block. The same in every lane."""
    return record("any", "bool", flag)


def settled(value: Number) -> Number:
    """The value, computed here and now. A compiler would rather put it off until after a long
    loop, and keep all its ingredients in registers meanwhile."""
    if isinstance(value, Lanes) and has_special_units():
        return record("settle", "float", value)
    return value


class Cell:
    """A number that loops and branches can change."""

    def __init__(self, start: Number = 0.0, kind: Kind = "float") -> None:
        self._cell = record("cell", kind, constant(start, kind))

    @property
    def value(self) -> Lanes:
        return record("read", self._cell.kind, self._cell)

    @value.setter
    def value(self, value: Number) -> None:
        record("assign", self._cell.kind, self._cell, constant(value, self._cell.kind))


def loop(count: Lanes | int) -> Iterator[Lanes]:
    """Count from 0 on the device. `count` is the same in every lane."""
    counter = record("loop", "word", constant(count, "word"))
    yield counter
    record("end", "word", counter)


@contextmanager
def when(flag: Lanes) -> Iterator[None]:
    """Branch on the device. `flag` is the same in every lane."""
    branch = record("when", "bool", flag)
    yield
    record("end", "bool", branch)


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor: (columns, images), a table that all images share, or the pixels."""

    slot: int
    kind: Kind

    def load(self, column: int = 0) -> Lanes:
        return record("load", self.kind, detail=(self.slot, column))

    def store(self, column: int, value: Number) -> None:
        record("store", "float", constant(value), detail=(self.slot, column))

    def at(self, index: Lanes | int, plus: int = 0) -> Lanes:
        """The table's entry at an index that is the same in every lane."""
        return record("at", self.kind, constant(index, "word"), detail=(self.slot, plus))

    def gather(self, index: Lanes, plus: int = 0) -> Lanes:
        return record("gather", self.kind, index, detail=(self.slot, plus))

    def pixels(self, per_image: int) -> Callable[[Lanes], Lanes]:
        """Read (images, per_image) pixels as floats, at an index that all lanes share."""
        opened = record("open_pixels", "float", detail=(self.slot, per_image))
        return lambda index: record("pixel", "float", opened, index, detail=(self.slot,))
