"""The compiler's own semantics: generated programs against NumPy, and what it must refuse."""

import operator
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spotfuse.kernels import choose_backend, compiler
from spotfuse.kernels.compiler import Cell, Dual, Kernel, exp, log, loop, when, where

IMAGES, INPUTS = 37, 3  # more than one block of lanes, and not a whole number of them


class NumpyCell:
    def __init__(self, start):
        self.value = start


@contextmanager
def numpy_when(flag, cell):
    before = cell.value
    yield
    cell.value = cell.value if flag else before


# The same program is run with each of these. Its arithmetic is exact in float32: multiples of
# 1/4 within +-64, so that rounding, fused multiply-adds and approximate units cannot differ.
NUMPY = SimpleNamespace(
    where=np.where,
    maximum=np.maximum,
    minimum=np.minimum,
    ceil=np.ceil,
    word=lambda x: x.astype(np.int32).view(np.uint32),
    real=lambda x: np.asarray(x, np.uint32).view(np.int32).astype(np.float32),
    cell=NumpyCell,
    loop=lambda count: (np.full(IMAGES, turn, np.uint32) for turn in range(count)),
    when=lambda turn, limit, cell: numpy_when(turn[0] < limit, cell),
)
LANES = SimpleNamespace(
    where=where,
    maximum=compiler.maximum,
    minimum=compiler.minimum,
    ceil=lambda x: x.ceil(),
    word=lambda x: x.to("word"),
    real=lambda x: x.to("float"),
    cell=Cell,
    loop=loop,
    when=lambda turn, limit, cell: when(turn.to("float") < limit),
)


def generated(ops, values, choose, depth=0, turn=None):
    """A random value made from `values`, through loops and branches nested up to three deep."""
    values = list(values)
    for _ in range(choose.randint(3, 9)):
        a, b, c = (choose.choice(values) for _ in range(3))
        number = choose.choice([0, 1, -1, 2, 0.5, -2.25])
        kind = choose.randrange(8 if depth < 3 else 6)
        if kind == 0:
            left, right = choose.choice([(a, b), (a, number), (number, a)])
            found = choose.choice([operator.add, operator.sub, operator.mul])(left, right)
        elif kind == 1:
            join = choose.choice([operator.and_, operator.or_, operator.xor])
            found = ops.where(join(a < b, ~(c > number)), a, -c)
        elif kind == 2:
            found = choose.choice([ops.maximum, ops.minimum])(abs(a), b)
        elif kind in (3, 4):
            names = ("add", "sub", "mul", "and_", "or_", "xor")
            word = getattr(operator, choose.choice(names))(ops.word(a), ops.word(b))
            found = ops.real((word << choose.randrange(1, 9) >> choose.randrange(1, 32)) & 63)
        elif kind == 5:
            found = a * b + c
        else:
            cell, state = ops.cell(a), choose.random()
            if kind == 6 or turn is None:
                for step in ops.loop(choose.randint(0, 3)):
                    inner = [*values, cell.value, ops.real(step)]
                    cell.value = generated(ops, inner, random.Random(state), depth + 1, step)
            else:
                with ops.when(turn, choose.randint(0, 2), cell):
                    inner = [*values, cell.value]
                    cell.value = generated(ops, inner, random.Random(state), depth + 1, turn)
            found = cell.value
        values.append(ops.ceil(ops.maximum(ops.minimum(found, 64.0), -64.0) * 4.0) * 0.25)
    return values[-1] + values[-2] - values[-3]


@pytest.mark.parametrize("seed", range(25), ids="seed{}".format)
def test_a_generated_program_agrees_with_numpy(device, seed):
    @Kernel
    def program(given, results):
        values = [given.load(column) for column in range(INPUTS)]
        for column in range(2):
            results.store(column, generated(LANES, values, random.Random(2 * seed + column)))

    given = np.random.default_rng(seed).integers(-32, 33, (INPUTS, IMAGES)).astype(np.float32) / 4
    results = torch.full((2, IMAGES), torch.nan, device=device)
    program(choose_backend(device), IMAGES, torch.tensor(given, device=device), results)
    expected = [generated(NUMPY, given, random.Random(2 * seed + column)) for column in range(2)]
    np.testing.assert_array_equal(results.cpu(), expected)


def test_inexact_functions_and_their_derivatives(device):
    @Kernel
    def functions(given, results):
        x = given.load()
        square = Dual.input("x", x) * Dual.input("x", x) - 3.0
        for column, value in enumerate([exp(-x), log(x), x.sqrt(), 2 / x, square.partials["x"]]):
            results.store(column, value)

    x = torch.logspace(-3, 1.3, 200, device=device)
    results = x.new_empty(5, 200)
    functions(choose_backend(device), 200, x, results)
    expected = torch.stack([(-x).exp(), x.log(), x.sqrt(), 2 / x, 2 * x])
    torch.testing.assert_close(results, expected, rtol=5e-6, atol=0)


def from_a_loop(x, _):
    for turn in loop(2):
        inside = x + turn.to("float")
    return inside


def from_a_branch(x, _):
    with when(compiler.any_lane(x > 0.0)):
        cell = Cell(x)
    return cell.value


def left_early(x, _):
    for _ in loop(2):
        return x


def branching_on_a_lane(x, _):
    with when(x > 0.0):
        return x


MISTAKES = {
    "equal": (lambda x, _: x * (x == x + 1.0), "unknown while recording"),
    "unequal": (lambda x, _: x * (x != 0), "unknown while recording"),
    "at most": (lambda x, _: where(x <= 0.0, x, 1.0), "unknown while recording"),
    "python's if": (lambda x, _: x if x > 0.0 else -x, "unknown while recording"),
    "float times flag": (lambda x, _: x * (x > 0.0), "mul cannot take float and bool"),
    "float plus word": (lambda x, _: x + x.to("word"), "add cannot take float and word"),
    "half a word": (lambda x, _: (x.to("word") + 0.5).to("float"), "0.5 is not a word"),
    "from a loop": (from_a_loop, "escaped its `loop`"),
    "from a branch": (from_a_branch, "escaped its `loop`"),
    "left early": (left_early, "left early"),
    "branch on a lane": (branching_on_a_lane, "same in every lane"),
    "index by a lane": (lambda x, table: table.at(x.to("word")), "same in every lane"),
    "table that changes": (lambda x, table: table.at(0), "only `load` can read"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_while_recording(name):
    formula, message = MISTAKES[name]
    kernel = Kernel(lambda values: values.store(0, formula(values.load(), values)))
    with pytest.raises(TypeError, match=message):
        kernel.record("numba", (torch.float32,))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (torch.ones(4).double(), torch.ones(4), "source is torch.float64"),
        (torch.ones(4), torch.ones(4).half(), "target is torch.float16"),
        (torch.ones(4).short(), torch.ones(4), "only `pixels` can read"),
        (torch.ones(4), torch.ones(4).int(), "only floats are stored"),
        (torch.ones(8)[::2], torch.ones(4), "contiguous"),
    ],
)
def test_a_buffer_that_would_be_misread_is_refused(source, target, message):
    with pytest.raises(TypeError, match=message):
        Kernel(lambda source, target: target.store(0, source.load()))("numba", 4, source, target)


def test_a_value_from_another_kernel_is_refused():
    kept = []
    Kernel(lambda values: kept.append(values.load())).record("numba", (torch.float32,))
    with pytest.raises(TypeError, match="escaped the kernel"):
        Kernel(lambda values: values.store(0, kept[0])).record("numba", (torch.float32,))
