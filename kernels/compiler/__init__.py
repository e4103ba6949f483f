"""Write a kernel once, for one image, and run it with one image in each SIMD lane or GPU thread.

A kernel is a plain Python function over `Lanes`. Calling it records its arithmetic, which
`triton_backend` turns into a Triton kernel and `numba_backend` into explicit vector code.
"""

from spotfuse.kernels.compiler.dual import Dual
from spotfuse.kernels.compiler.elementary import SumOfLogs, exp, log, rough_exp2, rough_log
from spotfuse.kernels.compiler.launch import Kernel, choose_backend
from spotfuse.kernels.compiler.recording import (
    Array,
    Buffer,
    Cell,
    Lanes,
    Number,
    any_lane,
    constant,
    limit_registers,
    loop,
    maximum,
    minimum,
    when,
    where,
)
