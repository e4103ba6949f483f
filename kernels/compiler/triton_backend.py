"""Write a recording out as a Triton kernel with one image in each thread."""

import hashlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from heapq import heappop, heappush
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import mangle_type

from spotfuse.kernels.compiler.recording import Argument, Recording, Signature, Source, Step

# One warp for each program, so that a branch needs a vote within the warp and no barrier.
LAUNCH: dict[str, Any] = {"LANES": 32, "num_warps": 1, "enable_fp_fusion": True}
DTYPES = {"float": "tl.float32", "word": "tl.uint32", "bool": "tl.int1"}
REGISTERS = {"f": "tl.float32", "r": "tl.int32", "l": "tl.int64"}  # by PTX constraint
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "less": "{0} < {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "negate": "{0} * -1.0",
    "not": "{0} == 0",
    "abs": "tl.abs({0})",
    "ceil": "tl.ceil({0})",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "convert": "{0}.to(tl.int32).to({dtype})",
    "view": "{0}.to({dtype}, bitcast=True)",
    "any": "tl.max(tl.broadcast_to({0}.to(tl.int32), (LANES,)), 0) != 0",
    "cell": "tl.broadcast_to({0}, (LANES,))",
    "read": "{0}",
    "scalar": "tl.cast({buffer}, tl.float32)",
    "open_pixels": "{buffer} + image * {column}",
}
ADDRESSES = {
    "load": "{buffer} + {column} * count + image",
    "store": "{buffer} + {column} * count + lane",
    "at": "{buffer} + {0}.to(tl.int32) + {column}",
    "gather": "{buffer} + {0}.to(tl.int32) + {column}",
    "pixel": "{0} + {1}.to(tl.int32)",
}
PORTABLE = {
    "settle": "{0}",
    "exp2": "tl.exp2({0})",
    "log2": "tl.log2({0})",
    "sqrt": "tl.sqrt({0})",
    "div": "{0} / {1}",
    "store": "tl.store({address}, {0}, mask=lane < count)",
    **dict.fromkeys(("load", "at", "gather", "pixel"), "tl.load({address}).to({dtype})"),
}


def _ptx(code: str, inputs: str, operands: str, pure: bool = True, output: str = "f") -> str:
    arguments = f'"{code}", "={output},{inputs}", [{operands}], {REGISTERS[output]}, {pure}, 1'
    return f"tl.inline_asm_elementwise({arguments})"


def _ptx_load(dtype: Any, read_only: bool, pure: bool) -> str:
    """Triton's coalescing pass walks the whole kernel for each tl.load and tl.store: a second
    apiece in the ELBO, to find the only layout there is."""
    letter = "f" if dtype.is_floating_point else "s" if dtype.is_signed else "u"
    code = f"ld.global{'.nc' * read_only}.{letter}{8 * dtype.itemsize} $0, [$1];"
    output = "f" if dtype.is_floating_point else "l" if dtype.itemsize == 8 else "r"
    return _ptx(code, "l", "({address}).to(tl.int64)", pure, output) + ".to({dtype})"


# What a GPU uses; the interpreter has no PTX.
HARDWARE = {
    "settle": _ptx("mov.f32 $0, $1;", "f", "{0}", pure=False),
    # One instruction each, where Triton's own log and division take 27 and 8.
    "exp2": _ptx("ex2.approx.ftz.f32 $0, $1;", "f", "{0}"),
    "log2": _ptx("lg2.approx.ftz.f32 $0, $1;", "f", "{0}"),
    "sqrt": _ptx("sqrt.approx.ftz.f32 $0, $1;", "f", "{0}"),
    "div": "{0} * " + _ptx("rcp.approx.ftz.f32 $0, $1;", "f", "{1}"),
    "store": _ptx(
        "{{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.global.f32 [$1], $2; mov.f32 $0, $2; }}",
        "l,f,r",
        "({address}).to(tl.int64), {0}, (lane < count).to(tl.int32)",
        pure=False,
    ),
}


def _variable_names(steps: list[tuple[int, Step]]) -> dict[int, str]:
    """A spent value's name goes to a later one of its block. Triton copies every name that is in
    scope at each loop and branch, which for thousands of names takes most of its time."""
    last_use = {earlier: position for position, step in steps for earlier in step.inputs}
    names: dict[int, str] = {}
    taken: list[list[tuple[int, str]]] = [[]]  # by open block: a heap of (last use, name)
    for position, step in steps:
        spent = taken[-1] and taken[-1][0][0] < position
        names[position] = heappop(taken[-1])[1] if spent else f"v{position}"
        heappush(taken[-1], (last_use.get(position, position), names[position]))
        if step.op in ("loop", "when"):
            taken.append([])
        elif step.op == "end":
            taken.pop()
    return names


def _with_scratch(recording: Recording) -> Signature:
    if recording.real != torch.float32:
        raise TypeError(f"{recording.name} is {recording.real}, which only a CPU runs")
    return (*recording.signature, torch.float32 if recording.scratch else None)


def launch_arguments(recording: Recording, count: int, arguments: Sequence[Argument]) -> list[Any]:
    like = next(value for value in arguments if isinstance(value, torch.Tensor))
    scratch = (
        like.new_empty(recording.scratch * count, dtype=torch.float32)
        if recording.scratch
        else None
    )
    return [value for value in (*arguments, scratch) if value is not None]


def write_source(recording: Recording) -> str:
    signature, written = _with_scratch(recording), recording.slots("store") | {-1}
    names = [*recording.arguments[: len(recording.signature)], "scratch"]
    on_hardware = not triton.knobs.runtime.interpret
    expressions = EXPRESSIONS | PORTABLE | (HARDWARE if on_hardware else {})
    used = [name for name, dtype in zip(names, signature, strict=False) if dtype is not None]
    lines = [
        "import triton",
        "import triton.language as tl",
        # Loads are one number wide, so alignment would buy nothing but more compiles.
        f"@triton.jit(do_not_specialize={['count', *used]})",
        f"def {recording.name}(count: tl.int64, {', '.join(used)}, LANES: tl.constexpr):",
        "    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)",
        "    count = count.to(tl.int64)",
        "    image = tl.minimum(lane, count - 1)  # spare lanes repeat the last image",
    ]
    depth, steps = 1, recording.live_steps()
    variables = _variable_names(steps)
    for position, (op, kind, inputs, detail) in steps:
        name, operands = variables[position], [variables[earlier] for earlier in inputs]
        fields: dict[str, Any] = {"dtype": DTYPES[kind]}
        if op in ("peek", "poke"):  # an `Array` is one more buffer
            op, detail = "load" if op == "peek" else "store", (-1, detail)
        if isinstance(detail, tuple):
            fields |= {"buffer": names[detail[0]], "column": detail[-1]}
        if op in ("load", "store") and len(operands) > (op == "store"):
            fields["column"] = f"({operands[-1]}.to(tl.int64) + {detail[-1]})"
        if op in ADDRESSES:
            fields["address"] = ADDRESSES[op].format(*operands, **fields)
        if op == "constant":
            statements = [f"{name} = tl.full((), float('{detail}'), {DTYPES[kind]})"]
            if kind == "word":
                statements = [f"{name} = tl.full((), {detail}, tl.uint32)"]
        elif op == "loop":  # `while`, because the interpreter cannot run range() to a tensor
            statements = [f"{name} = tl.full((), 0, tl.uint32)", f"while {name} < {operands[0]}:"]
        elif op == "when":
            statements = [f"if {operands[0]}:"]
        elif op == "end":
            statements = [f"{operands[0]} += 1"] if kind == "word" else []
        elif op == "assign":
            statements = [f"{operands[0]} = tl.broadcast_to({operands[1]}, (LANES,))"]
        else:
            expression = expressions[op]
            if on_hardware and op in ("load", "gather", "pixel"):
                expression = _ptx_load(signature[detail[0]], op != "load", detail[0] not in written)
            statements = [f"{name} = {expression.format(*operands, **fields)}"]
        lines += ["    " * depth + statement for statement in statements]
        depth += (op in ("loop", "when")) - (op == "end")
    return "\n".join(lines) + "\n"


def load_kernel(recording: Recording) -> Any:
    """The `triton.jit` function. Triton reads source from a file, so it goes in Triton's cache."""
    source = write_source(recording)
    digest = hashlib.sha256(source.encode()).hexdigest()
    path = get_cache_manager(digest).put(source, f"{recording.name}.py", binary=False)
    spec = importlib.util.spec_from_file_location(f"spotfuse_{recording.name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, recording.name)


def launch_options(recording: Recording) -> dict[str, Any]:
    return {"maxnreg": recording.most_registers} | LAUNCH


def compile_for(capability: int, recording: Recording) -> Any:
    """Compile for a card that need not be here, as 90 for sm_90."""
    function = load_kernel(recording)
    types = [
        mangle_type(torch.empty(0, dtype=dtype)) if isinstance(dtype, torch.dtype) else "fp32"
        for dtype in _with_scratch(recording)
        if dtype is not None
    ]
    named = dict(zip(function.arg_names, ["i64", *types, "constexpr"], strict=True))
    options = launch_options(recording)
    source = ASTSource(function, named, {"LANES": options.pop("LANES")})
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def build(source: Source) -> Callable[..., None]:
    recording = source.record()
    function = load_kernel(recording)

    def run(count: int, arguments: Sequence[Argument], work_each: int = 1) -> None:
        device = next(value.device for value in arguments if isinstance(value, torch.Tensor))
        used = launch_arguments(recording, count, arguments)
        options = launch_options(recording)
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            function[(triton.cdiv(count, options["LANES"]),)](count, *used, **options)

    return run
