"""Read safetensors files a few rows at a time.

The `safetensors` package would need torch for BF16, and maps whole files into memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .json_file import MAX_JSON_BYTES, Fields, is_whole, parse_object, read_object

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# The speculators format maps a cut vocabulary to the target's, and back.
_TOKEN_MAPS = ("d2t", "t2d")
_MAP_STORAGE = {"I64": "<i8", "I32": "<i4", "BOOL": "?"}
_PIECE_VALUES = 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def integers(self) -> np.ndarray:
        values = np.fromfile(self.path, _MAP_STORAGE[self.dtype], math.prod(self.shape), offset=self.offset)
        return values.astype(np.int64)

    def pieces(self) -> Iterator[np.ndarray]:
        """Yield the values as float32 matrices of whole rows."""
        storage, columns, rows = np.dtype(_STORAGE[self.dtype]), self.shape[-1], math.prod(self.shape[:-1])
        step = max(1, _PIECE_VALUES // columns)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for row in range(0, rows, step):
                size = min(step, rows - row) * columns * storage.itemsize
                if len(data := file.read(size)) < size:
                    raise ValueError(f"{self.path} became shorter while it was read")
                values = np.frombuffer(data, storage).reshape(-1, columns)
                if self.dtype == "BF16":
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                if not np.isfinite(values).all():
                    raise ValueError(f"{self.path} is damaged: {self.name} holds a NaN or an infinity")
                yield values.astype(np.float32, copy=False)


def read_shard(path: Path) -> list[StoredTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        header_size = int.from_bytes(start, "little")
        if start == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if header_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is not a safetensors file")
        if 8 + header_size > file_size:
            raise ValueError(f"{path} is {'truncated' if file_size else 'empty'}; download it again")
        header = parse_object(file.read(header_size), f"the header of {path}")
    header.pop("__metadata__", None)

    tensors = []
    for name, entry in header.items():
        where = f"{path}: tensor {name!r:.80}"
        fields = Fields(entry if isinstance(entry, dict) else {}, where)
        dtype, shape, span = (fields.values.get(key) for key in ("dtype", "shape", "data_offsets"))
        storage = _MAP_STORAGE if name in _TOKEN_MAPS else _STORAGE
        if not (isinstance(dtype, str) and dtype in storage):
            raise fields.error("dtype", "{}, {} or {}".format(*storage))
        if not (isinstance(shape, list) and len(shape) <= 4 and all(map(is_whole, shape))):
            raise fields.error("shape", "a list of up to 4 sizes")
        size = math.prod(shape) * np.dtype(storage[dtype]).itemsize
        if not (isinstance(span, list) and span and is_whole(span[0], most=2**63) and span[1:] == [span[0] + size]):
            raise fields.error("data_offsets", f"two offsets {size} bytes apart")
        offset = 8 + header_size + span[0]
        if offset + size > file_size:
            raise ValueError(f"{path} is truncated: it has {file_size} bytes and needs {offset + size} or more")
        tensors.append(StoredTensor(name, path, offset, dtype, tuple(shape)))
    return tensors


def shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        single = folder / "model.safetensors"
        # macOS leaves a "._" file beside each file that it copies to a foreign disk.
        paths = [single] if single.exists() else sorted(folder.glob("[!.]*.safetensors"))
        if not paths:
            raise ValueError(f"{folder} holds no safetensors files")
        return paths
    fields = Fields(read_object(index), index)
    names = list(fields.object("weight_map").values())
    if not names or not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
        raise fields.error("weight_map", "a map from tensor names to files in the same folder")
    paths = [folder / name for name in sorted(set(names))]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise ValueError(f"{folder} lacks {missing[0]}, which {index.name} lists")
    return paths
