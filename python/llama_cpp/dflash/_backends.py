"""ggml's backends, which a portable wheel holds as modules that ggml would look for beside the interpreter."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llama_cpp._ctypes_extensions import load_shared_library

from ._windows import search_path

# What a program may call before any other. Loading at import would start CUDA in a process that may yet fork.
_FIRST_CALLS = (
    "llama_backend_init",
    "llama_load_model_from_file",
    "llama_model_load_from_file",
    "llama_model_load_from_splits",
    "llama_numa_init",
    "llama_print_system_info",
    "llama_supports_gpu_offload",
    "llama_supports_rpc",
)
_GPU_TYPES = (1, 2)  # of ggml_backend_dev_type: a card, an integrated GPU


@functools.cache
def _ggml(folder: Path) -> ctypes.CDLL:
    ggml: ctypes.CDLL = load_shared_library("ggml", folder)
    ggml.ggml_backend_reg_count.restype = ctypes.c_size_t
    ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    if not ggml.ggml_backend_reg_count():
        os.environ["PATH"] = search_path()
        ggml.ggml_backend_load_all_from_path(os.fsencode(folder))
    return ggml


def load_on_first_call(bindings: dict[str, Any], folder: Path) -> None:
    """Does nothing in a build whose backends are linked in."""

    def after_loading(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            _ggml(folder)
            return function(*args)

        return call

    if any(folder.glob("*ggml-cpu-*")):
        bindings.update({name: after_loading(bindings[name]) for name in _FIRST_CALLS})


def has_gpu(folder: Path) -> bool:
    """`llama_supports_gpu_offload` is also true wherever the RPC backend is built."""
    return any(_ggml(folder).ggml_backend_dev_by_type(kind) for kind in _GPU_TYPES)
