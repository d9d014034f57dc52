"""Copies of a hybrid model's recurrent state, which unlike a KV cache cannot be cut back to a prefix."""

from __future__ import annotations

import ctypes

import numpy as np
import numpy.typing as npt

from llama_cpp import llama_cpp

Blob = npt.NDArray[np.uint8]

# Checkpoints sit this far before a prompt's end. The first is ahead of the `<think>` tokens that a Qwen3.5 chat drops
# on its next turn; the others serve edits. Each costs a pass and a copy of 150 MiB on the 27B, so they are few.
DISTANCES = (512, 32, 4)
# A shorter prefix is read again faster than it is copied.
SHORTEST_PREFIX = 32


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
    """At most `limit` states, each keyed by the number of tokens of the current text that it has read."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.states: dict[int, Blob] = {}
        self.drafts: dict[int, Blob] = {}  # the sources' at some of them, since a window cannot move back either

    def plan(self, start: int, end: int) -> list[int]:
        """Where to stop for a checkpoint while reading a prompt from `start` to `end`."""
        positions = (end - distance for distance in DISTANCES[max(len(DISTANCES) - self.limit, 0) :])
        return [at for at in positions if at >= max(start, SHORTEST_PREFIX) and at not in self.states]

    def take(self, ctx: llama_cpp.llama_context_p, position: int, draft: Blob | None) -> None:
        evicted = self.states.pop(self._least_useful(position)) if len(self.states) >= self.limit else None
        self.states[position] = read_sequence(ctx, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, evicted)
        self.drafts = {
            at: blob for at, blob in {**self.drafts, position: draft}.items() if at in self.states and blob is not None
        }

    def restore(self, ctx: llama_cpp.llama_context_p, n_tokens: int) -> int:
        """Load the last state at or before `n_tokens` and return its position, or 0 if there is none."""
        position = max((at for at in self.states if at <= n_tokens), default=0)
        if position and not (
            write_sequence(ctx, self.states[position], llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
            and llama_cpp.llama_memory_seq_pos_min(llama_cpp.llama_get_memory(ctx), 0) == position - 1
        ):
            self.drop_after(0)
            raise RuntimeError("a checkpoint of the recurrent state is damaged, and has been dropped")
        return position

    def drop_after(self, n_tokens: int) -> None:
        for position in [at for at in self.states if at > n_tokens]:
            del self.states[position]
            self.drafts.pop(position, None)

    def newest(self) -> dict[int, Blob]:
        """A copy, since eviction writes over a state's buffer."""
        return {position: self.states[position].copy() for position in sorted(self.states)[-1:]}

    def _least_useful(self, end: int) -> int:
        """The one whose loss adds the least reading, relative to what an edit there must read anyway."""
        positions = sorted(self.states)
        gaps = {at: at - before for before, at in zip([0, *positions], positions)}
        return min(positions, key=lambda at: gaps[at] / (end - at + DISTANCES[-1]))
