"""Values that record the arithmetic done on them.

Python's own loops and branches run while recording, so they unroll. `loop` and `when` run on the
device, and only a `Cell` carries a value out of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

import torch

Kind = Literal["float", "word", "bool"]  # float32, uint32 and a flag
Argument = torch.Tensor | float | None
Signature = tuple[torch.dtype | type[float] | None, ...]

KINDS: dict[torch.dtype, Kind] = {
    torch.float32: "float",
    torch.float64: "float",  # where the whole kernel is
    torch.int32: "word",
    torch.int64: "word",  # its low half
    torch.bool: "bool",
}
EFFECTS = {"store", "poke", "assign", "loop", "when", "end"}
NEVER_SHARED = EFFECTS | {"cell", "read", "load", "peek", "settle"}  # it matters when these run
PER_LANE = {"cell", "load", "peek", "open_pixels"}  # the rest vary by lane only if inputs do
SAME_IN_EVERY_LANE = {"loop", "when", "at", "pixel", "load", "store", "peek", "poke"}  # the index
# The kinds of input that each operation takes, by their first letters.
INPUT_KINDS = {
    op: kinds.split()
    for ops, kinds in {
        "add sub mul": "ff ww",
        "div less maximum minimum": "ff",
        "and or xor": "ww bb",
        "shift_left shift_right": "ww",
        "negate abs sqrt ceil exp2 log2 settle": "f",
        "store poke": "f fw",
        "not any when": "b",
        "convert view": "f w",
        "where": "bff",
        "loop at gather peek": "w",
        "pixel": "fw",
        "assign": "ff ww",
        "cell": "f w",
    }.items()
    for op in ops.split()
}


class Step(NamedTuple):
    op: str
    kind: Kind
    inputs: tuple[int, ...]  # positions of earlier steps
    detail: Any = None  # a constant's value, a buffer's slot, a column


@dataclass(eq=False)
class Recording:
    name: str
    arguments: list[str]
    signature: Signature
    has_special_units: bool  # GPUs compute exp2 and log2 in hardware
    real: torch.dtype = torch.float32  # of every float. Only a CPU has float64, and no exp or log
    scratch: int = 0  # floats in each lane's `Array`s
    steps: list[Step] = field(default_factory=list)
    most_registers: int | None = None  # of a GPU thread; None leaves it to the assembler
    # By open block: the steps that can be shared, and the positions of all its values.
    _blocks: list[tuple[dict[Step, int], set[int]]] = field(default_factory=lambda: [({}, set())])
    _per_lane: set[int] = field(default_factory=set)

    def add(self, step: Step) -> int:
        """The step's position: an earlier one's, if that has the same value and is in scope."""
        for shared, _ in self._blocks:
            if step in shared:
                return shared[step]
        self._check(step)
        position = len(self.steps)
        if step.op in ("loop", "when"):
            self._blocks.append(({}, set()))
        elif step.op == "end":
            self._blocks.pop()
        elif step.op not in NEVER_SHARED:
            self._blocks[-1][0][step] = position
        self._blocks[-1][1].add(position)
        if step.op in PER_LANE or (step.op != "any" and self._per_lane.intersection(step.inputs)):
            self._per_lane.add(position)
        self.steps.append(step)
        return position

    def _check(self, step: Step) -> None:
        op, inputs = step.op, step.inputs
        kinds = [self.steps[position].kind for position in inputs]
        if op in INPUT_KINDS and "".join(kind[0] for kind in kinds) not in INPUT_KINDS[op]:
            raise TypeError(f"{op} cannot take {' and '.join(kinds)}")
        if op in ("convert", "view") and {step.kind, *kinds} != {"float", "word"}:
            raise TypeError(f"{op} goes between float and word, not {kinds[0]} and {step.kind}")
        if not all(any(position in block for _, block in self._blocks) for position in inputs):
            raise TypeError("a value has escaped its `loop` or `when`: carry it out in a Cell")
        if op == "view" and self.real != torch.float32:
            raise TypeError("exp, log and `view` need float32")
        shared = inputs[1:] if op in ("pixel", "store", "poke") else inputs
        if op in SAME_IN_EVERY_LANE and self._per_lane.intersection(shared):
            raise TypeError(f"`{op}` needs a value that is the same in every lane")

    def slots(self, *ops: str) -> set[int]:
        """The arguments that these operations use."""
        return {step.detail[0] for step in self.steps if step.op in ops}

    def finish(self) -> None:
        if len(self._blocks) > 1:
            raise TypeError("a `loop` was left early: the device has no break or return")
        for slot in self.slots("store") & self.slots("at", "gather", "pixel"):
            raise TypeError(f"{self.arguments[slot]} is stored to, so only `load` can read it")

    def live_steps(self) -> list[tuple[int, Step]]:
        """The steps that reach an effect, with their positions."""
        needed: set[int] = set()
        for position, step in reversed(list(enumerate(self.steps))):
            if step.op in EFFECTS or position in needed:
                needed.update((position, *step.inputs))
        return [(position, self.steps[position]) for position in sorted(needed)]


class Source(NamedTuple):
    """A kernel to build. Recording takes up to half a second, which a cached build can skip."""

    record: Callable[[], Recording]
    real: torch.dtype
    identity: str | None  # equal only where the recordings would be


ACTIVE: ContextVar[Recording] = ContextVar("recording")


def has_special_units() -> bool:
    return ACTIVE.get().has_special_units


def limit_registers(count: int) -> None:
    ACTIVE.get().most_registers = count


def record(op: str, kind: Kind, *inputs: "Lanes", detail: Any = None) -> "Lanes":
    if any(value.recording is not ACTIVE.get() for value in inputs):
        raise TypeError("a value has escaped the kernel that recorded it")
    step = Step(op, kind, tuple(value.position for value in inputs), detail)
    return Lanes(ACTIVE.get().add(step), kind)


def constant(value: "Number", kind: Kind = "float") -> "Lanes":
    if isinstance(value, Lanes):
        return value
    if kind != "float" and not (isinstance(value, int) and 0 <= value < 2**32):
        raise TypeError(f"{value!r} is not a {kind}")
    return record("constant", kind, detail=float(value) if kind == "float" else int(value))


def _binary(
    op: str, *, neutral: int | None = None, swap: bool = False, flag: bool = False
) -> Callable[["Lanes", "Number"], "Lanes"]:
    def method(self: "Lanes", other: "Number") -> "Lanes":
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        if not isinstance(other, Lanes) and other == neutral and self.kind != "bool":
            return self
        pair = (self, constant(other, self.kind))
        return record(op, "bool" if flag else self.kind, *(pair[::-1] if swap else pair))

    return method


class Lanes:
    """One number for each image in flight."""

    def __init__(self, position: int, kind: Kind) -> None:
        self.position, self.kind, self.recording = position, kind, ACTIVE.get()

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

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError("a lane's value is unknown while recording: use <, >, `where` or `when`")

    __bool__ = __eq__ = __ne__ = __le__ = __ge__ = _unknown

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


class Array:
    """Rows of floats that are each lane's own: on a CPU's stack, or in a GPU's memory. A row's
    number is the same in every lane, and it must be written before it is read."""

    def __init__(self, rows: int, columns: int) -> None:
        recording = ACTIVE.get()
        self.first, self.columns = recording.scratch, columns
        recording.scratch += rows * columns

    def __getitem__(self, row: Lanes | int) -> list[Lanes]:
        start = constant(row, "word") * self.columns
        return [record("peek", "float", start, detail=self.first + i) for i in range(self.columns)]

    def __setitem__(self, row: Lanes | int, values: Sequence[Number]) -> None:
        start = constant(row, "word") * self.columns
        for i, value in zip(range(self.columns), values, strict=True):
            record("poke", "float", constant(value), start, detail=self.first + i)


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
    name: str
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.dtype.is_floating_point and self.dtype != ACTIVE.get().real:
            raise TypeError(f"{self.name} is {self.dtype}, but the kernel is {ACTIVE.get().real}")

    @property
    def kind(self) -> Kind:
        if self.dtype not in KINDS:
            raise TypeError(f"{self.name} is {self.dtype}, which only `pixels` can read")
        return KINDS[self.dtype]

    def load(self, column: Lanes | int = 0) -> Lanes:
        """A `column` that is found on the device is the same in every lane."""
        if isinstance(column, Lanes):
            return record("load", self.kind, column, detail=(self.slot, 0))
        return record("load", self.kind, detail=(self.slot, column))

    def store(self, column: Lanes | int, value: Number) -> None:
        if self.kind != "float":
            raise TypeError(f"only floats are stored, but {self.name} is {self.dtype}")
        if isinstance(column, Lanes):
            record("store", "float", constant(value), column, detail=(self.slot, 0))
        else:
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
