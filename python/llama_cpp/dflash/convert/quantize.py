"""Turn rows of float32 into the bytes of a GGUF type."""

from __future__ import annotations

import functools
import math
from ctypes import CDLL, c_bool, c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np
from gguf import GGMLQuantizationType


def byte_size(shape: tuple[int, ...], storage: GGMLQuantizationType) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, storage))


def quantize(values: np.ndarray, storage: GGMLQuantizationType, name: str) -> bytes:
    try:
        if storage == GGMLQuantizationType.Q4_K:  # the gguf package can read K-quants, but not write them
            return _quantize_in_ggml(values, storage)
        with np.errstate(over="raise"):
            return gguf.quantize(values, storage).tobytes()
    except FloatingPointError:
        raise ValueError(f"{name} has values outside the range of {storage.name}; convert to bf16 or f32") from None


def _quantize_in_ggml(values: np.ndarray, storage: GGMLQuantizationType) -> bytes:
    rows = np.ascontiguousarray(values, np.float32)
    blocks = np.empty(byte_size(rows.shape, storage), np.uint8)
    _ggml().ggml_quantize_chunk(storage, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, None)
    if not _ggml().ggml_validate_row_data(storage, blocks.ctypes.data, blocks.size):
        raise FloatingPointError("a block's scale overflows F16")
    return blocks.tobytes()


@functools.cache
def _ggml() -> CDLL:
    # bench reads metadata through this package in a checkout, which has no bindings
    from llama_cpp import llama_cpp
    from llama_cpp._ctypes_extensions import load_shared_library

    lib: CDLL = load_shared_library("ggml-base", llama_cpp._base_path)
    lib.ggml_quantize_chunk.restype = c_size_t
    lib.ggml_quantize_chunk.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
    lib.ggml_validate_row_data.restype = c_bool
    lib.ggml_validate_row_data.argtypes = [c_int, c_void_p, c_size_t]
    return lib
