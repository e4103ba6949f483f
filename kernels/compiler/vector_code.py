"""Translate a recording to LLVM vector instructions, 16 images at a time.

The code is portable: LLVM splits the vectors to suit AVX2 or NEON.
"""

import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from spotfuse.kernels.compiler.recording import Recording, Step

WIDTH = 16
BIT, INT32, INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "negate": "fneg"}
INTEGER_OPS = {"and": "and_", "or": "or_", "not": "not_", "shift_left": "shl"}
INTEGER_OPS |= {"shift_right": "lshr", "add": "add", "sub": "sub", "mul": "mul", "xor": "xor"}
FLUSH_DENORMALS = 0x8040


def vector(element: Any) -> Any:
    return ir.VectorType(element, WIDTH)


def indices(values: Sequence[int] | range) -> Any:
    return vector(INT32)(list(values))


class Translator:
    """Emits the code for images start to stop. `addresses` points to one address an argument."""

    def __init__(self, builder: Any, recording: Recording, addresses: Any, count: Any) -> None:
        self.builder, self.recording, self.count = builder, recording, count
        self.signature = signature = recording.signature
        self.addresses = [
            builder.load(builder.gep(addresses, [INT64(slot)])) for slot in range(len(signature))
        ]
        self.scopes: list[ExitStack] = []
        self.real = ir.DoubleType() if recording.real == torch.float64 else ir.FloatType()
        self.elements = {"float": self.real, "word": INT32, "bool": BIT}
        self.scratch = cgutils.alloca_once(builder, vector(self.real), size=recording.scratch or 1)

    def emit(self, start: Any, stop: Any) -> None:
        builder = self.builder
        blocks = cgutils.for_range_slice(builder, start, stop, INT64(WIDTH))
        with self.flushing_denormals(), blocks as (self.first, _):
            self.in_range = self.first_lanes(builder.sub(self.count, self.first))
            values: dict[int, Any] = {}
            for position, step in self.recording.live_steps():
                values[position] = self.step(step, *(values[earlier] for earlier in step.inputs))

    def step(self, step: Step, *inputs: Any) -> Any:
        builder, (op, kind, _, detail) = self.builder, step
        result = vector(self.elements[kind])
        if kind == "float" and op in FLOAT_OPS:
            return getattr(builder, FLOAT_OPS[op])(*inputs, flags=("contract",))
        if op in INTEGER_OPS:
            return getattr(builder, INTEGER_OPS[op])(*inputs)
        match op:
            case "constant":
                return result([detail] * WIDTH)
            case "less":
                return builder.fcmp_ordered("<", *inputs)
            case "where":
                return builder.select(*inputs)
            case "maximum" | "minimum":
                beyond = builder.fcmp_ordered("<" if op == "maximum" else ">", *inputs)
                return builder.select(beyond, inputs[1], inputs[0])
            case "abs" | "sqrt" | "ceil":
                name = f"llvm.{op.replace('abs', 'fabs')}.v16{self.real.intrinsic_name}"
                return self.call(name, result, *inputs)
            case "convert":
                return (builder.sitofp if kind == "float" else builder.fptosi)(*inputs, result)
            case "view":
                return builder.bitcast(*inputs, result)
            case "any":
                flags = builder.bitcast(builder.and_(*inputs, self.in_range), ir.IntType(WIDTH))
                return self.splat(builder.icmp_unsigned("!=", flags, flags.type(0)))
            case "cell":
                cell = cgutils.alloca_once(builder, result)
                builder.store(*inputs, cell)
                return cell
            case "read":
                return builder.load(*inputs)
            case "assign":
                return builder.store(inputs[1], inputs[0])
            case "loop":
                self.scopes.append(ExitStack())
                counting = cgutils.for_range(builder, self.shared(*inputs))
                return self.splat(self.scopes[-1].enter_context(counting).index)
            case "when":
                self.scopes.append(ExitStack())
                return self.scopes[-1].enter_context(builder.if_then(self.shared(*inputs)))
            case "end":
                return self.scopes.pop().close()
            case "peek" | "poke":
                place = builder.gep(
                    self.scratch, [builder.add(self.shared(inputs[-1]), INT32(detail))]
                )
                return builder.load(place) if op == "peek" else builder.store(inputs[0], place)
            case "pixel":
                return builder.load(builder.gep(inputs[0], [self.shared(inputs[1])]))
        return self.memory_step(step, *inputs)

    def memory_step(self, step: Step, *inputs: Any) -> Any:
        builder, (op, kind, _, (slot, *column)) = self.builder, step
        if op == "open_pixels":
            return self.transposed_pixels(slot, *column)
        if op in ("load", "store"):
            found = inputs[op == "store" :]
            row = builder.zext(self.shared(*found), INT64) if found else INT64(*column)
            pointer = self.pointer(slot, builder.mul(self.count, row), self.first)
            if op == "store":
                arguments = (inputs[0], pointer, INT32(1), self.in_range)
                name = f"llvm.masked.store.v16{self.real.intrinsic_name}.p0"
                return self.call(name, ir.VoidType(), *arguments)
            stored = self.masked_load(pointer, self.in_range)
        elif op == "gather":
            stored = vector(self.pointer(slot).type.pointee)(None)
            for lane in map(INT32, range(WIDTH)):
                index = builder.extract_element(*inputs, lane)
                entry = builder.load(self.pointer(slot, index, INT64(*column)))
                stored = builder.insert_element(stored, entry, lane)
        else:
            offsets = [*map(self.shared, inputs), *map(INT64, column)]
            stored = self.splat(builder.load(self.pointer(slot, *offsets)))
        return stored if kind == "float" else builder.trunc(stored, vector(self.elements[kind]))

    def transposed_pixels(self, slot: int, per_image: int) -> Any:
        """Copy the block's images to the stack as one vector a pixel, in tiles of 16 x 16."""
        builder, dtype = self.builder, self.signature[slot]
        assert isinstance(dtype, torch.dtype)
        tiles = -(-per_image // WIDTH)
        scratch = cgutils.alloca_once(builder, vector(self.real), size=tiles * WIDTH)
        last = builder.sub(self.count, INT64(1))
        with cgutils.for_range(builder, INT64(tiles)) as tile:
            first_pixel = builder.mul(tile.index, INT64(WIDTH))
            inside = self.first_lanes(builder.sub(INT64(per_image), first_pixel))
            rows = []
            for lane in range(WIDTH):
                image = self.smaller(builder.add(self.first, INT64(lane)), last)
                pointer = self.pointer(slot, builder.mul(image, INT64(per_image)), first_pixel)
                row = self.masked_load(pointer, inside)
                if not dtype.is_floating_point:
                    convert = builder.sitofp if dtype.is_signed else builder.uitofp
                    row = convert(row, vector(self.real))
                rows.append(row)
            half = WIDTH // 2
            for _ in range(4):  # four perfect shuffles transpose 16 x 16
                rows = [
                    builder.shuffle_vector(
                        upper, lower, indices([at + i // 2 + i % 2 * WIDTH for i in range(WIDTH)])
                    )
                    for upper, lower in zip(rows[:half], rows[half:], strict=True)
                    for at in (0, half)
                ]
            for pixel, row in enumerate(rows):
                builder.store(row, builder.gep(scratch, [builder.add(first_pixel, INT64(pixel))]))
        return scratch

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Spots' tails underflow, and x86 takes some 150 cycles over each denormal."""
        if platform.machine().lower() not in ("x86_64", "amd64"):
            yield
            return
        builder = self.builder
        saved, changed = (cgutils.alloca_once(builder, INT32) for _ in range(2))
        self.call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
        builder.store(builder.or_(builder.load(saved), INT32(FLUSH_DENORMALS)), changed)
        self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), changed)
        yield
        self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)

    def pointer(self, slot: int, *offsets: Any) -> Any:
        dtype = self.signature[slot]
        integers = isinstance(dtype, torch.dtype) and not dtype.is_floating_point
        element = ir.IntType(8 * getattr(dtype, "itemsize", 0)) if integers else self.real
        pointer = self.builder.inttoptr(self.addresses[slot], element.as_pointer())
        for offset in offsets:
            pointer = self.builder.gep(pointer, [offset])
        return pointer

    def masked_load(self, pointer: Any, mask: Any) -> Any:
        element = pointer.type.pointee
        name = f"llvm.masked.load.v16{element.intrinsic_name}.p0"
        return self.call(name, vector(element), pointer, INT32(1), mask, vector(element)(None))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def first_lanes(self, count: Any) -> Any:
        count = self.builder.trunc(self.smaller(count, INT64(WIDTH)), INT32)
        return self.builder.icmp_signed("<", indices(range(WIDTH)), self.splat(count))

    def smaller(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def splat(self, value: Any) -> Any:
        single = self.builder.insert_element(vector(value.type)(None), value, INT32(0))
        return self.builder.shuffle_vector(single, single, indices([0] * WIDTH))

    def shared(self, value: Any) -> Any:
        return self.builder.extract_element(value, INT32(0))
