"""A `Llama`'s dealings with its cache, which other models may share."""

from __future__ import annotations

import hashlib
import sqlite3
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import llama_cpp

from ._states import Mismatch, SavedSession, StateError, is_count, n_ids, saved_origin

if TYPE_CHECKING:
    from llama_cpp import Llama, LlamaState

Key = tuple[int, ...]


class Query(list[int]):
    """A prompt, which also tells the package's caches what is of no use to the model that asks."""

    def __init__(self, prompt: Sequence[int], origin: str, skipped: set[Key]) -> None:
        super().__init__(prompt)
        self.mark, self.skipped = _mark(origin), skipped
        self.found: Key | None = None


def best_key(prompt: Sequence[int], keys: Any, shared_length: Any) -> Key | None:
    """Of a cache's keys, the first that shares the most with the prompt."""
    if isinstance(prompt, Query):
        keys = (
            key for key in keys if key not in prompt.skipped and (not key or key[-1] >= 0 or key[-1:] == prompt.mark)
        )
    lengths: dict[Key, int] = {key: length for key in keys if (length := shared_length(key, prompt))}
    best = max(lengths, key=lengths.__getitem__, default=None)
    if isinstance(prompt, Query):
        prompt.found = best
    return best


def disk_key(tokens: Sequence[int], state: LlamaState) -> Key:
    """It ends in a mark of the origin, so that no model reads or overwrites the entries of another."""
    return (*tokens, *_mark(saved_origin(getattr(state, "session", None))))


def _mark(origin: str) -> Key:
    """A negative number, which no token equals. A state without flash attention also serves a model with it."""
    lines = [line for line in origin.splitlines() if not line.startswith("flash_attn")]
    return (-2 - int(hashlib.sha256(str(lines).encode()).hexdigest()[:15], 16),) if lines else ()


def load(llama: Llama, prompt: Sequence[int]) -> bool:
    """Load the cache's best state if it has read more of `prompt` than the model. A KeyError is a miss."""
    cache: Any = llama.cache
    query = Query(prompt, llama._session.origin, set(llama._session.foreign_keys))
    while True:
        try:
            return _load(llama, cache[query], prompt)
        except Mismatch:
            if query.found is None:  # a cache of the program's own
                raise KeyError("the state is not for this model") from None
            query.skipped.add(query.found)
            # an unmarked entry would be read from disk and proved again for each request
            if isinstance(cache, llama_cpp.LlamaDiskCache) and query.found[-1] >= 0:
                llama._session.foreign_keys.add(query.found)
        except StateError as error:
            if not hasattr(cache, "_discard"):
                raise
            cache._discard(query)
            raise StateError(f"{error}; it has been removed from the cache") from error


def _load(llama: Llama, state: Any, prompt: Sequence[int]) -> bool:
    if not hasattr(state, "llama_state"):
        raise StateError(f"a {type(state).__name__} is not a state")
    if is_count(n_tokens := getattr(state, "n_tokens", 0)) and llama._n_ctx < n_tokens <= n_ids(state):
        raise Mismatch("the state is of a larger context")
    held = llama.longest_token_prefix(llama._input_ids.tolist(), prompt)
    if n_ids(state) and llama.longest_token_prefix(state.input_ids.tolist(), prompt) <= held:
        return False
    seed = llama._seed
    try:
        with llama._session._checkpoints.keeping(min(held, n_tokens) if is_count(n_tokens) else 0):
            llama.load_state(state)
    except StateError:
        llama._seed = seed
        raise
    return True


def store(llama: Llama, tokens: Sequence[int]) -> None:
    """The reply is finished by now, and must not be lost to a full disk."""
    cache: Any = llama.cache
    state = llama.save_state()
    try:
        cache[tokens] = state
    except (OSError, sqlite3.OperationalError) as error:
        warnings.warn(f"the state could not be written to the cache: {error}", stacklevel=2)


def read_entry(entries: Any, key: Key) -> Any:
    """Unpickle an entry of a disk cache."""
    try:
        return entries[key]
    except KeyError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise StateError(f"an entry of the cache in {entries.directory} cannot be read: {error}") from error


def cached_size(state: LlamaState) -> int:
    """The bytes of a state that count towards a cache's capacity."""
    saved: SavedSession | None = getattr(state, "session", None)
    arrays = [saved["logits"], *saved["checkpoints"].values(), *saved["drafts"].values()] if saved else []
    return state.llama_state_size + sum(array.nbytes for array in arrays if array is not None)
