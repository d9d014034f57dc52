"""Check a `LlamaState` before a model uses it: that it is whole, and that it fits."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import numpy.typing as npt

from llama_cpp import llama_cpp

from . import _origin
from ._checkpoints import Blob

if TYPE_CHECKING:
    from llama_cpp import Llama, LlamaState

Logits = npt.NDArray[np.single]


class StateError(ValueError, RuntimeError):
    """A saved state is damaged, or does not fit the model."""


class Mismatch(StateError):
    """The state may be whole, and another model or other settings could use it."""


class _Parts(TypedDict):
    logits: Logits | None
    checkpoints: dict[int, Blob]
    drafts: dict[str, Blob]  # the sources' caches, under the name of the draft's file, or under ""


class SavedSession(_Parts, total=False):
    """Rides on a `LlamaState`. Plain types only, so that the pickle also loads in stock llama-cpp-python.

    The states of 0.3.38+ddtree.1 lack the keys below, and stock's have no session at all.
    """

    n_tokens: int  # the state's own may have been lowered since
    settings: dict[str, str]  # from 0.3.38+ddtree.3 on, with "origin"
    checksum: int
    drafts_checksum: int


def seal(llama: Llama, state: LlamaState) -> LlamaState:
    saved: Any = state.session
    settings = {**_settings(llama), "origin": llama._session.origin}
    saved.update(n_tokens=state.n_tokens, settings=settings, drafts_checksum=_crc(saved["drafts"]))
    saved["checksum"] = _checksum(state, saved)
    return state


def check(llama: Llama, state: LlamaState) -> None:
    """Raise `StateError` for what can be seen without touching the model."""
    if not hasattr(state, "llama_state"):
        raise TypeError(f"expected a LlamaState, not {type(state).__name__}")
    saved: SavedSession | None = getattr(state, "session", None)
    try:
        damage = _find_damage(state, saved)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        damage = f"a part is missing or of the wrong type ({error!r:.80})"
    if damage:
        raise StateError(f"the state is damaged: {damage}")
    if (n_vocab := state.scores.shape[1]) != llama._n_vocab:
        raise Mismatch(f"the state is of a model with {n_vocab} tokens, and this one has {llama._n_vocab}")
    if state.n_tokens > llama._n_ctx:
        raise Mismatch(f"the state holds {state.n_tokens} tokens, and n_ctx is {llama._n_ctx}")
    if conflict := _origin.conflict(saved_origin(saved), llama._session.origin):
        raise Mismatch(f"the state was {conflict}")


def prove(llama: Llama, state: LlamaState) -> None:
    """For a state that libllama has loaded: unless `check` could compare origins, raise if it is not this model's."""
    saved: SavedSession | None = getattr(state, "session", None)
    if not (saved_origin(saved) and llama._session.origin) and (reason := _origin.disproof(llama, state.n_tokens)):
        raise (StateError if reason.startswith("the state is damaged") else Mismatch)(reason)


def saved_origin(saved: SavedSession | None) -> str:
    return saved.get("settings", {}).get("origin", "") if saved else ""


def refusal(llama: Llama, saved: SavedSession | None) -> StateError:
    """Why libllama has refused a state that passed `check`."""
    ours = _settings(llama)
    if saved is None or "settings" not in saved:
        return Mismatch(f"the state is damaged, or was saved with another {', '.join(ours)}")
    theirs = saved["settings"]
    changes = [f"{key} {theirs.get(key)} (here {value})" for key, value in ours.items() if theirs.get(key) != value]
    return Mismatch(f"the state was saved with {', '.join(changes) or 'another model, or a larger n_ctx'}")


def whole_drafts(saved: SavedSession) -> dict[str, Blob] | None:
    """The draft's part, or None where it is damaged."""
    drafts = saved.get("drafts")
    if not isinstance(drafts, dict) or not all(map(_is_blob, drafts.values())):
        return None
    return drafts if "checksum" not in saved or saved.get("drafts_checksum") == _crc(drafts) else None


def pickled_fields(state: LlamaState) -> dict[str, Any]:
    """A program may edit these fields, so their checksum is taken only when the state is written out."""
    return {**vars(state), "pickle_checksum": _editable_checksum(vars(state))}


def unpickled_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "pickle_checksum" in fields and fields["pickle_checksum"] != _editable_checksum(fields):
        raise StateError("the state is damaged: its length, seed or scores do not match their checksum")
    return {name: value for name, value in fields.items() if name != "pickle_checksum"}


def _find_damage(state: LlamaState, saved: SavedSession | None) -> str | None:
    n_saved = saved.get("n_tokens", state.n_tokens) if saved else state.n_tokens
    if not (is_count(state.n_tokens) and state.n_tokens <= n_saved <= n_ids(state)):
        return f"it claims {state.n_tokens!r:.20} tokens, and does not hold them"
    size = memoryview(state.llama_state).nbytes
    if not (is_count(state.llama_state_size) and state.llama_state_size <= size):
        return f"it has {size} of its {state.llama_state_size!r:.20} bytes"
    if state.scores.ndim != 2 or state.scores.dtype.kind != "f" or not isinstance(state.seed, (int, np.integer)):
        return "its scores or its seed are of the wrong type"
    if saved is None:
        return None
    if saved.keys() & {"n_tokens", "settings", "checksum"} and saved["checksum"] != _checksum(state, saved):
        return "it does not match its checksum"
    logits = saved["logits"]
    if logits is not None and (logits.shape != state.scores.shape[1:] or logits.dtype != np.single):
        return "its logits do not match its scores"
    if not all(is_count(at) and at > 0 and _is_blob(blob) for at, blob in saved["checkpoints"].items()):
        return "a checkpoint is malformed"
    return None


def _settings(llama: Llama) -> dict[str, str]:
    """What decides the layout of libllama's state."""
    params = llama.context_params
    return {
        "model": llama._model.desc(),
        "type_k": str(params.type_k),
        "type_v": str(params.type_v),
        "flash_attn": str(params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED),
    }


def _checksum(state: LlamaState, saved: SavedSession) -> int:
    tokens = state.input_ids[: saved["n_tokens"]]
    data = np.frombuffer(state.llama_state, np.uint8)[: state.llama_state_size]
    return _crc([tokens, data, saved["logits"], saved["checkpoints"], saved["settings"]])


def _editable_checksum(fields: dict[str, Any]) -> int:
    return _crc([fields.get(name) for name in ("n_tokens", "seed", "scores")])


def _crc(value: object, crc: int = 0) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.ravel().data, _crc((value.dtype.str, value.shape), crc))
    if isinstance(value, (dict, list, tuple)):
        for item in value.items() if isinstance(value, dict) else value:
            crc = _crc(item, crc)
        return crc
    return zlib.crc32(f"{value};".encode(errors="replace"), crc)


def n_ids(state: LlamaState) -> int:
    ids = getattr(state, "input_ids", None)
    return len(ids) if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu" else 0


def is_count(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and bool(value >= 0)


def _is_blob(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1 and value.flags.c_contiguous
