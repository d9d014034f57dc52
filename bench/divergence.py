#!/usr/bin/env python3
"""The mean KL divergence from token-by-token decoding of ordinary batches of 24, and of trees of 24 nodes.

For upstream's own batches, point LLAMA_CPP_LIB_PATH at an unpatched build and pass --no-tree.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import numpy.typing as npt

from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.dflash import DraftTree, LlamaTreeDraftModel
from llama_cpp.dflash.verify.measure import Deviation

Logits = npt.NDArray[np.single]

N_PROMPT, N_NODES = 32, 24


class KnownText(LlamaTreeDraftModel):
    """Drafts the text's next 11 tokens, among 12 wrong siblings."""

    budget = N_NODES - 1

    def __init__(self, text: Sequence[int]) -> None:
        self.text = text

    def draft_tree(self, input_ids: npt.NDArray[np.intc], /) -> DraftTree:
        truth = [*self.text[len(input_ids) :], *self.text][: N_NODES // 2]
        return DraftTree.from_branches([*([*truth[:d], truth[d] ^ 1] for d in range(len(truth))), truth[:-1]])


def in_batches(llama: Llama, text: Sequence[int], size: int) -> Iterator[Logits]:
    llama.reset()
    llama.eval(text[:N_PROMPT])
    for start in range(N_PROMPT, len(text), size):
        piece = text[start : start + size]
        llama._batch.set_batch(piece, start, True)
        llama._ctx.decode(llama._batch)
        for row in range(len(piece)):
            yield np.ctypeslib.as_array(llama._ctx.get_logits_ith(row), (llama.n_vocab(),)).copy()


def in_trees(llama: Llama, text: Sequence[int]) -> list[Logits]:
    rows: list[Logits] = []

    def follow_text(seen: npt.NDArray[np.intc], logits: Logits) -> Logits:
        rows.append(np.array(logits))
        logits[text[len(seen) % len(text)]] = 1e9
        return logits

    llama.reset()
    llama.draft_model = KnownText(text)
    with closing(llama.generate(text[:N_PROMPT], temp=0.0, logits_processor=LogitsProcessorList([follow_text]))) as run:
        while len(rows) <= len(text) - N_PROMPT:
            next(run)
    return rows[1:]  # the first came with the prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-n", "--n-tokens", type=int, default=192)
    parser.add_argument("--no-tree", action="store_true")
    args = parser.parse_args()

    with closing(Llama(args.model, n_ctx=1024, n_gpu_layers=-1, verbose=False)) as llama:
        text = llama.tokenize(Path(statistics.__file__).read_bytes()[:20000])[-(N_PROMPT + args.n_tokens) :]
        plain = list(in_batches(llama, text, 1))
        others = {"batches": list(in_batches(llama, text, N_NODES))}
        if not args.no_tree:
            others["trees"] = in_trees(llama, text)

    for name, rows in others.items():
        deviations = [Deviation.between(a, b) for a, b in zip(plain, rows)]
        flips = sum(deviation.flipped for deviation in deviations)
        print(
            f"{name}: KL {statistics.fmean(d.kl for d in deviations):.2e}, top token differs in {flips} of {len(rows)}"
        )


if __name__ == "__main__":
    main()
