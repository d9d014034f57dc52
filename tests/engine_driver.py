"""Run the engine's rounds by hand, to see what the draft proposed and to choose which path is kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import llama_cpp
from llama_cpp.dflash import _native
from llama_cpp.dflash._verifiers import make_verifier
from llama_cpp.llama_speculative import LlamaDraftModel


class Driver:
    def __init__(self, llama: llama_cpp.Llama, drafter: LlamaDraftModel, text: Sequence[int]) -> None:
        self.llama, self.verifier = llama, make_verifier(llama, drafter)
        self.text = list(text)  # ends with the root, which is not decoded yet
        llama.eval(self.text[:-1])
        self.verifier.observe(self.text[:-1], 0, len(text) - 1)

    def verify(self) -> None:
        self.verifier.verify(np.array(self.text, np.intc), 255, 0.0)

    def logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.llama._ctx.get_logits_ith(row), (self.llama.n_vocab(),)).copy()

    def candidates(self, depth: int, parent_rank: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The draft's best tokens at a depth (from 1) and their log-probabilities."""
        tokens, log_probs = np.zeros(16, np.intc), np.zeros(16, np.single)
        count = _native.library().llama_dflash_get_candidates(
            vars(self.verifier)["engine"], depth, parent_rank, tokens.ctypes.data, log_probs.ctypes.data, len(tokens)
        )
        return tokens[: max(count, 0)], log_probs[: max(count, 0)]

    def accept(self, tokens: Sequence[int]) -> int:
        """Walk as if the sampler chose `tokens`, up to the first that the tree lacks. Returns the nodes accepted."""
        for count, token in enumerate(tokens):
            self.text.append(int(token))
            if self.verifier.step(int(token))[0] < 0:
                self.verifier.commit(count + 1)
                return count
        raise ValueError("the walk needs a last token that leaves the tree")


@contextmanager
def drive(target: Path, drafter: LlamaDraftModel, text: Sequence[int]) -> Iterator[Driver]:
    f32 = llama_cpp.GGML_TYPE_F32
    llama = llama_cpp.Llama(str(target), type_k=f32, type_v=f32, n_threads=1, n_threads_batch=1, verbose=False)
    with closing(llama), closing((driver := Driver(llama, drafter, text)).verifier):
        yield driver
