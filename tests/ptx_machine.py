"""A pytest plugin, `-p tests.ptx_machine`: CPU tensors go through Triton's PTX for a GPU.

Triton's interpreter skips the inline PTX and the compiler, and its logs are exact. This runs the
real code a warp at a time, with errors like the hardware's, and checks every address.
"""

import re

import numpy as np
import torch

from spotfuse.kernels.compiler import launch, numba_backend, triton_backend
from spotfuse.kernels.compiler.recording import Recording

WARP = 32
TYPES = {"pred": np.dtype(bool), "f32": np.dtype("f4")}
TYPES |= {
    f"{letter}{8 * size}": np.dtype(f"{'i' if letter == 's' else 'u'}{size}")
    for letter in "bsu"
    for size in (1, 2, 4, 8)
}
COMPARISONS = {"eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less}
COMPARISONS |= {"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
ROUNDINGS = {"rpi": np.ceil, "rmi": np.floor, "rzi": np.trunc}
ARITHMETIC = {
    "bfe": lambda a, start, length: (a >> start) & ((1 << length) - 1),
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "shf.l.wrap": lambda low, high, by: (high << by) | (low >> (32 - by)),
    "selp": lambda a, b, flag: np.where(flag, a, b),
    "redux.sync.max": lambda a, lanes: np.full_like(a, a.max()),
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "ex2": lambda a: np.exp2(a.astype(float)) * (1 + 2**-23),
    "lg2": lambda a: np.log2(a.astype(float)) + 1e-7,
}


def parse(ptx):
    """Instructions as (guard, opcode's parts, operands), and the place of each label."""
    body = ptx[ptx.index("$L__func_begin0") : ptx.index("$L__func_end0")]
    body = re.sub(r"//.*|\.loc\s.*|[{}]|(?<=[\[+]) | (?=[\]+])", "", body)
    instructions, labels = [], {}
    for statement in body.split(";"):
        *marks, text = statement.split(":")
        labels |= {mark.strip(): len(instructions) for mark in marks}
        words = text.replace(",", " ").split()
        if words and not words[0].startswith("."):
            guard = words.pop(0)[1:] if words[0].startswith("@") else None
            instructions.append((guard, words[0].split("."), words[1:]))
    return instructions, labels


def flushed(values):
    tiny = values.dtype == np.float32 and abs(values) < np.finfo(np.float32).tiny
    return np.where(tiny, values * 0, values)


class Warp:
    def __init__(self, program, parameters, memory):
        self.parameters, self.memory = parameters, memory
        self.registers = {"%tid.x": np.arange(WARP, dtype="u4")}
        self.registers["%ctaid.x"] = np.full(WARP, program, "u4")

    def run(self, instructions, labels):
        at = 0
        while instructions[at][1] != ["ret"]:
            guard, opcode, operands = instructions[at]
            active = np.ones(WARP, bool)
            if guard:
                active = self.registers[guard.lstrip("!")] ^ guard.startswith("!")
            at += 1
            if opcode[0] == "st":
                self.access(operands[0], "f4", active, self.read(operands[1], TYPES["f32"]))
                continue
            assert active.all() or not active.any(), "the kernels branch a whole warp at a time"
            if active[0] and opcode[0] == "bra":
                at = labels[operands[0]]
            elif active[0]:
                self.registers[operands[0]] = self.compute(opcode, *operands)

    def read(self, operand, dtype):
        if operand in self.registers:
            value = self.registers[operand]
            return value if value.dtype.kind == "b" else value.view(dtype)
        if operand.startswith("%"):  # never set, as on a path that does not use it
            return np.full(WARP, -1).astype(f"u{dtype.itemsize}").view(dtype)
        bits = int(operand.replace("0f", "0x", operand.startswith("0f")), 0) % 256**dtype.itemsize
        return np.full(
            WARP, min(bits, 1) if dtype.kind == "b" else bits, f"u{dtype.itemsize}"
        ).view(dtype)

    def access(self, operand, dtype, active=slice(None), stored=None):
        register, _, offset = operand.strip("[]").partition("+")
        addresses = (self.read(register, TYPES["s64"]) + int(offset or 0))[active]
        for first, data in self.memory:
            places = addresses - first
            if ((places >= 0) & (places + np.dtype(dtype).itemsize <= len(data))).all():
                index, misaligned = np.divmod(places, np.dtype(dtype).itemsize)
                assert not misaligned.any()
                if stored is not None:
                    data.view(dtype)[index] = stored[active]
                return data.view(dtype)[index]
        raise AssertionError(f"{operand} lies outside every argument")

    def compute(self, opcode, target, *operands):
        name, dtype = opcode[0], TYPES[opcode[-1]]
        if name == "ld" and opcode[1] == "param":
            return np.full(WARP, self.parameters[int(operands[0].strip("]").split("_")[-1])])
        if name == "ld":
            loaded = self.access(operands[0], dtype)
            size = 8 if target.startswith("%rd") else 2 if target.startswith("%rs") else 4
            return loaded.astype(f"{dtype.kind}{size}")
        if "wide" in opcode:
            wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
            product = np.multiply(*(self.read(each, dtype).astype(wide) for each in operands[:2]))
            return product + (self.read(operands[2], wide) if name == "mad" else 0)
        values = [self.read(each, dtype) for each in operands]
        values = [*map(flushed, values)] if "ftz" in opcode else values
        if name == "cvt":
            return ROUNDINGS.get(opcode[1], np.asarray)(*values).astype(TYPES[opcode[-2]])
        if name == "setp":
            unordered = opcode[1].endswith("u") and np.isnan(values).any(0)
            return COMPARISONS[opcode[1][:2]](*values) | unordered
        function = ARITHMETIC.get(".".join(opcode[:-1])) or ARITHMETIC.get(name)
        if function is None or "hi" in opcode:
            raise NotImplementedError(
                f"this Triton writes an instruction that is not known here: {opcode}"
            )
        assert opcode[-1] == "u32" or name != "bfe", "only the unsigned bfe is known here"
        result = function(*values).astype(dtype)
        return flushed(result) if "ftz" in opcode else result


def build(source):
    recording = source.record()
    code = parse(triton_backend.compile_for(90, recording).asm["ptx"])

    def run(count, arguments, work_each):
        arguments = triton_backend.launch_arguments(recording, count, arguments)
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        memory = [(t.data_ptr(), t.detach().view(-1).numpy().view("u1")) for t in tensors]
        parameters = [np.int64(count)] + [
            np.int64(each.data_ptr()) if isinstance(each, torch.Tensor) else np.float32(each)
            for each in arguments
        ]
        with np.errstate(all="ignore"):
            for program in range(-(-count // WARP)):
                Warp(program, parameters, memory).run(*code)

    return run


numba_backend.build = build
launch.Recording = lambda *named, has_special_units, real: Recording(
    *named, has_special_units=True, real=real
)
