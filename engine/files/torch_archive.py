"""Read a `torch.save` archive as NumPy arrays, without running anything that it names.

`torch.load(weights_only=True, mmap=True)` cannot map a file larger than memory, and reads past the
end of a short record without a word. It also needs a process-wide allow-list for Tapqir's labels.
Here each name that a pickle may ask for is answered by a function of ours, and tensors become
views of the mapped file, so only the AOIs in use are ever read.
"""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.errors import InputError

ZIP_SIGNATURE = b"PK\x03\x04"
_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "i2",
    "Int": "i4",
    "Long": "i8",
    "Half": "f2",
    "Float": "f4",
    "Double": "f8",
}
_TORCH_TYPES = {f"{name}Storage": code for name, code in _STORAGES.items()}
_TORCH_TYPES |= {"uint16": "u2", "uint32": "u4", "uint64": "u8"}
SMALL_RECORD = 1 << 24  # bytes
_TOO_SHORT = "the header claims more than the file holds"


def read_archive(path: Path) -> Any:
    """The saved object, with tensors and arrays as read-only NumPy arrays.

    Small records are checked here. The others are left to `check_archive`.
    """
    saved = _Unpickler(path).load()
    if not isinstance(saved, dict):
        return saved
    return {key: item.values if isinstance(item, _Array) else item for key, item in saved.items()}


def check_archive(
    path: Path, part: int = 0, parts: int = 1, sums: dict[str, int] | None = None
) -> dict[str, int]:
    """Check the large records. Each has one CRC, so ranks carry `sums` through a part each."""
    archive, sums = _Unpickler(path), dict(sums or {})
    for name, entry in archive.entries.items():
        if entry.file_size > SMALL_RECORD:
            piece = np.array_split(archive.record(name), parts)[part]
            sums[name] = zlib.crc32(piece.data, sums.get(name, 0))
            if part == parts - 1:
                _compare(entry, sums[name])
    return sums


def _compare(entry: zipfile.ZipInfo, crc: int) -> None:
    if entry.CRC not in (crc, 0):  # torch can be told to store none
        raise InputError(f"damaged (the checksum of {entry.filename[:80]!r} fails)")


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise InputError("a zip archive, but not one that Tapqir wrote")
        self.file, self.entries = np.asarray(np.memmap(path, np.uint8, "r")), entries
        big = "byteorder" in entries and self.record("byteorder").tobytes() == b"big"
        self.byte_order = ">" if big else "<"
        super().__init__(io.BytesIO(self.record("data.pkl").data))

    def record(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise InputError("a compressed archive, which Tapqir does not write")
        lengths = struct.unpack_from("<HH", self.file.data, entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(lengths)
        if start + entry.file_size > len(self.file):
            raise InputError(_TOO_SHORT)
        record = self.file[start : start + entry.file_size]
        if len(record) <= SMALL_RECORD:
            _compare(entry, zlib.crc32(record.data))
        return record

    def persistent_load(self, key: Any) -> np.ndarray:
        _, code, name, _device, count = key
        dtype = np.dtype(self.byte_order + code)
        record = self.record(f"data/{name}")
        if not 0 <= count * dtype.itemsize <= len(record):
            raise InputError(_TOO_SHORT)
        return record[: count * dtype.itemsize].view(dtype)

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _TORCH_TYPES:
            return _TORCH_TYPES[name]
        try:
            found = _ALLOWED[module.replace("numpy.core", "numpy._core"), name]
        except KeyError:
            wanted = f"{module}.{name}"[:80]
            raise InputError(f"refused, as it asks for the Python object {wanted!r}") from None
        # A fresh wrapper, since a pickle can set attributes on whatever it is handed.
        return (lambda *arguments: found(*arguments)) if callable(found) else found


def _tensor(storage: np.ndarray, start: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    last = start + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if min(start, *shape, *strides, 0) < 0 or (math.prod(shape) and last >= len(storage)):
        raise InputError(_TOO_SHORT)
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, start * size, [s * size for s in strides])


def _typed_tensor(storage: np.ndarray, *arguments: Any) -> np.ndarray:
    """torch stores its newer types as bytes, and names the type after the layout."""
    return _tensor(storage.view(f"<{arguments[5]}"), *arguments)


class _Type:
    """A pickled NumPy dtype. NumPy's own unpickling would trust sizes, flags and object fields."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufVUS" or self.dtype.hasobject:
            raise InputError("refused, as it holds an array of Python objects")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, order, _, names, fields, size = state[:6]
        if names:
            formats, offsets = [fields[n][0].dtype for n in names], [fields[n][1] for n in names]
            layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
            self.dtype = np.dtype(layout)
        else:
            self.dtype = self.dtype.newbyteorder(order)


class _Array:
    """A pickled NumPy array, rebuilt from its bytes alone."""

    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, content = state
        if math.prod(shape) * kind.dtype.itemsize != len(content):
            raise InputError(_TOO_SHORT)
        values = np.frombuffer(content, kind.dtype)
        self.values = values.reshape(shape, order="F" if fortran else "C")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _typed_tensor,
    ("torch.storage", "UntypedStorage"): "u1",
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "scalar"): lambda kind, raw: np.frombuffer(raw, kind.dtype)[0],
    # Pickle's protocol 2 spells bytes in these two ways.
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin1"),
    ("__builtin__", "bytes"): lambda: b"",
}
