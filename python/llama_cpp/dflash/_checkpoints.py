"""Copies of a hybrid model's recurrent state, which unlike a KV cache cannot be cut back to a prefix."""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from llama_cpp import llama_cpp

from . import _native

Blob = npt.NDArray[np.uint8]

SHORTEST_PREFIX = 32
INTERVAL = 8192
# before the end of a bare text, which may be a chat in a format of its own
_LAST_LINE = 32
# the most tokens between the end of one message and the `<think>` that opens the next
_HEADER = 16


def chat_places(tokens: npt.NDArray[np.intc], message_ends: Sequence[int], think: Sequence[int]) -> list[int]:
    """The start of the last message, then where the next prompt is likely to leave this one. Empty if it is not a chat.

    The first message that holds thinking loses it once the user speaks again. A side request shares only the first
    message, and an edit changes the user's last.
    """
    starts: list[int] = (np.flatnonzero(np.isin(tokens, message_ends)) + 1).tolist()
    if not starts:
        return []

    def thinks(start: int) -> bool:
        return any(tokens[at : at + len(think)].tolist() == think for at in range(start, start + _HEADER))

    reply = next((index for index, start in enumerate(starts) if thinks(start)), len(starts) - 1)
    return [starts[-1], starts[reply], starts[0], starts[max(reply - 1, 0)]]


def read_sequence(ctx: llama_cpp.llama_context_p, flags: int = 0, reuse: Blob | None = None) -> Blob:
    size = llama_cpp.llama_state_seq_get_size_ext(ctx, 0, flags)
    blob = reuse if reuse is not None and len(reuse) == size else np.empty(size, np.uint8)
    if llama_cpp.llama_state_seq_get_data_ext(ctx, _as_c_array(blob), size, 0, flags) != size:
        raise RuntimeError("Failed to copy the state of the sequence")
    return blob


def write_sequence(ctx: llama_cpp.llama_context_p, blob: Blob, flags: int = 0) -> bool:
    return bool(llama_cpp.llama_state_seq_set_data_ext(ctx, _as_c_array(blob), len(blob), 0, flags) == len(blob))


def _as_c_array(blob: Blob) -> ctypes.Array[ctypes.c_uint8]:
    return (ctypes.c_uint8 * len(blob)).from_address(blob.ctypes.data)


class Checkpoints:
    """At most `limit` states, each keyed by the number of tokens of the current text that it has read.

    The server's planner says where they go, and which to give up.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit if limit and _native.is_present() else 0
        self.states: dict[int, Blob] = {}
        self.drafts: dict[int, Blob] = {}  # the sources' at some of them, since a window cannot move back either
        self._uses: collections.Counter[int] = collections.Counter()
        self._parting = -1  # where the next prompt leaves the last
        self._prompt = _native.Outline()

    def plan(self, start: int, end: int, places: list[int]) -> list[int]:
        """Where to stop for a checkpoint while reading a prompt from `start` to `end`. See `chat_places`."""
        reply, *turns = places or [-1, end - _LAST_LINE, -1, -1]
        self._prompt = _native.Outline(end, reply, (*turns,), self._parting, INTERVAL, self.limit)
        self._parting = -1
        stops, at = [max(self.states, default=0)], max(start, SHORTEST_PREFIX)
        while (
            self.limit and 0 < (at := _native.library().llama_dflash_next_checkpoint(self._prompt, stops[-1], at)) < end
        ):
            stops.append(at)
        return stops[1:]

    def take(self, ctx: llama_cpp.llama_context_p, position: int, draft: Blob | None) -> None:
        kept = self._sifted([*sorted(self.states), position], self.limit)
        spares = [self._drop(at) for at in self.states.keys() - kept]
        self.states[position] = read_sequence(ctx, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, *spares[:1])
        if draft is not None:
            self.drafts[position] = draft

    def restore(self, ctx: llama_cpp.llama_context_p, n_tokens: int) -> int:
        """Load the last state at or before `n_tokens` and return its position, or 0 if there is none."""
        position = max((at for at in self.states if at <= n_tokens), default=0)
        if position and not (
            write_sequence(ctx, self.states[position], llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
            and llama_cpp.llama_memory_seq_pos_min(llama_cpp.llama_get_memory(ctx), 0) == position - 1
        ):
            self.drop_after(0)
            raise RuntimeError("a checkpoint of the recurrent state is damaged, and has been dropped")
        self._uses[position] += 1
        return position

    def drop_after(self, n_tokens: int) -> None:
        for position in [at for at in self.states if at > n_tokens]:
            self._drop(position)
            if n_tokens:
                self._parting = n_tokens

    @contextlib.contextmanager
    def keeping(self, n_tokens: int) -> Iterator[None]:
        """Around the load of a text that starts with the same `n_tokens`: their checkpoints serve it too."""
        states = {at: blob for at, blob in self.states.items() if at <= n_tokens}
        drafts = dict(self.drafts)
        yield
        for at in sorted(states.keys() - self.states.keys(), reverse=True)[: max(self.limit - len(self.states), 0)]:
            self.states[at] = states[at]
            if at in drafts:
                self.drafts[at] = drafts[at]

    def worth_saving(self) -> dict[int, Blob]:
        """The newest, and in a chat those for dropped thinking and a side request. Copies, since buffers are reused."""
        kept = self._sifted(sorted(self.states), 3 if self._prompt.reply > 0 else 1) if self.states else set()
        return {position: self.states[position].copy() for position in sorted(kept)}

    def _drop(self, position: int) -> Blob:
        self.drafts.pop(position, None)
        del self._uses[position]
        return self.states.pop(position)

    def _sifted(self, positions: list[int], limit: int) -> set[int]:
        prompt = _native.Outline.from_buffer_copy(self._prompt)
        prompt.n_count = limit
        kept, uses = np.array(positions, np.int32), np.array([self._uses[at] for at in positions], np.int32)
        _native.library().llama_dflash_sift_checkpoints(prompt, kept.ctypes.data, uses.ctypes.data, len(kept))
        return set(kept.tolist()) - {0}
