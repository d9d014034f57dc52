"""Lossless tree speculation for `Llama`: pass one of these drafters as `draft_model`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._states import StateError
    from .drafters import DraftTree, LlamaDFlashDecoding, LlamaTreeDecoding, LlamaTreeDraftModel
    from .stats import DraftStats

__all__ = ["DraftStats", "DraftTree", "LlamaDFlashDecoding", "LlamaTreeDecoding", "LlamaTreeDraftModel", "StateError"]
_MODULES = {"DraftStats": ".stats", "StateError": "._states"}


def __getattr__(name: str) -> Any:
    # Imported on use: upstream's modules import this package, and the benchmark runs without the native library.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES.get(name, ".drafters"), __name__), name)
