"""Numba's disk cache, made harmless: whatever is wrong with it, the code is compiled afresh."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import caching, serialize


class _Checksummed(caching.CompileResultCacheImpl):
    """Numba would run damaged machine code, so long as it unpickled."""

    def reduce(self, result: Any) -> tuple[int, bytes]:
        content = serialize.dumps(super().reduce(result))
        return zlib.crc32(content), content

    def rebuild(self, context: Any, saved: tuple[int, bytes]) -> Any:
        checksum, content = saved
        if zlib.crc32(content) != checksum:
            raise ValueError("the cached code is damaged")
        return super().rebuild(context, pickle.loads(content))


class _Cache(caching.FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()  # so that the fresh code can be saved
            return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):  # the disk is full, or the damaged index could not be replaced
            super().save_overload(*entry)


def compile_cached(function: Callable[..., None], signature: str) -> Callable[..., None]:
    """`numba.njit(signature, nogil=True, cache=True)(function)`"""
    kernel: Any = numba.njit(nogil=True)(function)
    with suppress(RuntimeError, OSError):  # no folder is writable
        kernel._cache = _Cache(function)
    kernel.compile(signature)
    kernel.disable_compile()
    return kernel
