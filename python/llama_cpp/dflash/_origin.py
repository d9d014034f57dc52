"""What has made a state, besides its tokens. A state of another origin would load, and give wrong text."""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING

import numpy as np

from . import _native
from ._checkpoints import Blob

if TYPE_CHECKING:
    from llama_cpp import Llama


def origin_of(llama: Llama) -> str:
    """Empty where it is not known. Such a model's states are then proved as they load, like those of older formats."""
    if llama.model_params.vocab_only or not _native.is_present():
        return ""
    path, lora = (os.fsencode(name) if name else None for name in (llama.model_path, llama.lora_path))
    settings = ctypes.byref(llama.model_params), ctypes.byref(llama.context_params)
    return str(
        (_native.library().llama_dflash_origin(llama.ctx, path, *settings, lora, llama.lora_scale) or b"").decode()
    )


def conflict(saved: str, here: str) -> str:
    """As "saved with ...", or empty."""
    if not (saved and here):
        return ""
    return str(_native.library().llama_dflash_origin_conflict(saved.encode(), here.encode()).decode())


def disproof(llama: Llama, n_tokens: int) -> str:
    """Why the state that has just been loaded cannot be this model's; empty if it can."""
    tokens = np.ascontiguousarray(llama.input_ids[:n_tokens], np.int32)
    if not _native.is_present() or _native.library().llama_dflash_prove(llama.ctx, tokens.ctypes.data, len(tokens)):
        return ""
    return _native.last_error()


def is_finite(llama: Llama, checkpoint: Blob) -> bool:
    return bool(_native.library().llama_dflash_checkpoint_is_finite(llama.ctx, checkpoint.ctypes.data, len(checkpoint)))
