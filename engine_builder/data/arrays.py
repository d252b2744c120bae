"""Read samples from `.npz` and `.npy` files without loading them whole."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quantrt.errors import InputError
from quantrt.tensors import FREE, Array, Shape, Tensors, TensorSpec, show_shape

_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class _Stored:
    """An array whose values have not been read yet."""

    file: IO[bytes]
    start: int
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]

    def read(self, first: int, count: int) -> Array:
        """Read `count` values from position `first`, in C order."""
        if self.fortran_order:
            first, count, wanted = 0, math.prod(self.shape), slice(first, first + count)
        self.file.seek(self.start + first * self.dtype.itemsize)
        values = np.frombuffer(self.file.read(count * self.dtype.itemsize), self.dtype, count)
        return values.reshape(self.shape, order="F").ravel()[wanted] if self.fortran_order else values


@dataclass(frozen=True)
class _Column:
    """How one stored array is split into samples of `shape`."""

    key: str
    shape: Shape
    count: int


class ArrayFile:
    """Arrays keyed by input name, with samples stacked on the batch axis or on an extra leading axis."""

    def __init__(self, path: Path, inputs: Sequence[TensorSpec], *, takes_pictures: bool) -> None:
        self.path, self._inputs = path, inputs
        with self._open() as arrays:
            keys = list(arrays)
            first = arrays[keys[0]]
            rgb = first.dtype == np.uint8 and len(first.shape) == 4 and first.shape[3] == 3
            self._holds_images = takes_pictures and rgb and inputs[0].dtype != "uint8"
            if self._holds_images:
                self._columns = [_Column(keys[0], first.shape[1:], first.shape[0])]
            else:
                self._columns = [self._cut(k, arrays[k], spec) for k, spec in zip(keys, inputs, strict=True)]
        counts = {column.key: column.count for column in self._columns}
        if 0 in counts.values() or len(set(counts.values()) - {1}) > 1:
            raise InputError(
                f"The arrays of '{path}' hold {counts} samples. Give each input the same number."
            )

    def __len__(self) -> int:
        return max(column.count for column in self._columns)

    def read(self, indexes: Sequence[int]) -> Iterator[Tensors | Array]:
        with self._open() as arrays:
            for index in indexes:
                parts = [self._part(arrays[column.key], column, index) for column in self._columns]
                if self._holds_images:
                    yield parts[0]
                else:
                    yield {s.name: part.astype(s.dtype) for s, part in zip(self._inputs, parts, strict=True)}

    def _part(self, stored: _Stored, column: _Column, index: int) -> Array:
        size = math.prod(column.shape)
        values = stored.read(size * (index % column.count), min(size, math.prod(stored.shape)))
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(
                f"Sample {index} of '{column.key}' in '{self.path}' has NaN or infinity. Remove it."
            )
        return np.resize(values, column.shape)  # Fewer samples than a fixed batch are repeated.

    def _match_keys(self, keys: list[str]) -> list[str]:
        names = [spec.name for spec in self._inputs]
        if set(names) <= set(keys):
            return names
        if len(names) == len(keys) == 1:
            return keys
        raise InputError(
            f"'{self.path}' holds the arrays {keys}, but the model's inputs are {names}. "
            "Save an .npz file with one array under each input's name."
        )

    def _cut(self, key: str, stored: _Stored, spec: TensorSpec) -> _Column:
        shape, found = stored.shape, f"'{key}' in '{self.path}' is {stored.dtype} {show_shape(stored.shape)}"
        wanted = np.dtype(spec.dtype)
        interchangeable = wanted.kind == stored.dtype.kind and (wanted.kind == "f" or wanted.itemsize > 1)
        if stored.dtype != wanted and not interchangeable:
            raise InputError(
                f"The array {found}, but the model takes {spec}. Save the values as the model takes them, "
                "after pre-processing; or, for uint8 RGB images, add --preset or --config."
            )
        if shape and spec.fits(shape[1:]):
            return _Column(key, shape[1:], shape[0])
        if len(shape) == len(spec.shape) > 0 and spec.fits((spec.shape[0], *shape[1:])):
            batch = 1 if spec.shape[0] == FREE else spec.shape[0]
            return _Column(key, (batch, *shape[1:]), max(shape[0] // batch, min(shape[0], 1)))
        if spec.fits(shape) or spec.fits((1, *shape)):
            return _Column(key, shape if spec.fits(shape) else (1, *shape), 1)
        stacked = "[samples, " + show_shape(spec.shape[1:])[1:]
        raise InputError(f"The array {found}, but the model takes {spec}. Save it with the shape {stacked}.")

    @contextmanager
    def _open(self) -> Iterator[dict[str, _Stored]]:
        """Open one array per model input, in input order."""
        try:
            with ExitStack() as stack:
                file = stack.enter_context(self.path.open("rb"))
                if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                    yield {key: _read_header(file) for key in self._match_keys([self.path.stem])}
                    return
                with zipfile.ZipFile(file) as archive:
                    keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
                yield {key: _read_header(self._open_member(key, stack)) for key in self._match_keys(keys)}
        except _DAMAGE as error:
            raise InputError(
                f"Cannot read the arrays of '{self.path}': {error}. Save them again with numpy.savez."
            ) from error

    def _open_member(self, key: str, stack: ExitStack) -> IO[bytes]:
        # One handle per member: with a shared one, early Python 3.12 and 3.13 seek to the wrong position.
        archive = stack.enter_context(zipfile.ZipFile(self.path))
        return stack.enter_context(archive.open(f"{key}.npy"))


def _read_header(file: IO[bytes]) -> _Stored:
    file.seek(0)
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    return _Stored(file, file.tell(), shape, fortran_order, dtype)
