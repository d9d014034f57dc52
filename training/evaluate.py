"""Measure the shipped drafts on held-out prompts with the real engine: tokens per round, looping outputs apart."""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from llama_cpp import Llama, LogitsProcessorList, llama_cpp
from llama_cpp.dflash import LlamaTreeDecoding
from llama_cpp.dflash.bench.prompts import read_prompts
from llama_cpp.dflash.demo import MODELS

from .join import join_head

LOOP_SPAN = 32
SOURCES = ("dflash", "mtp", "lookup")


@dataclass
class Tally:
    outputs: int = 0
    rounds: int = 0
    accepted: int = 0

    @property
    def tokens_per_round(self) -> float:
        return 1 + self.accepted / self.rounds if self.rounds else float("nan")


def loops(tokens: Sequence[int]) -> bool:
    """A loop is easy to draft, and would flatter the figures."""
    spans = [tuple(tokens[start : start + LOOP_SPAN]) for start in range(len(tokens) - LOOP_SPAN + 1)]
    return len(set(spans)) < len(spans)


@contextmanager
def _target(drafter: LlamaTreeDecoding | None, n_predict: int) -> Iterator[Llama]:
    options = {"n_ctx": 512 + n_predict, "n_gpu_layers": -1, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    options["seed"] = 1  # with a seed, the trees do not follow the sampler's noise
    with tempfile.TemporaryDirectory() as folder:
        path = join_head(MODELS / "demo-target.gguf", MODELS / "demo-mtp.gguf", Path(folder, "target.gguf"))
        with closing(Llama(str(path), draft_model=drafter, **options)) as llama:  # type: ignore[arg-type]
            yield llama


def _complete(llama: Llama, prompt: str, n_predict: int, **sampling: Any) -> list[int]:
    llama.reset()
    tokens = []
    with closing(llama.generate(llama.tokenize(prompt.encode()), top_k=20, top_p=0.95, min_p=0, **sampling)) as stream:
        for token in itertools.islice(stream, n_predict):
            tokens.append(token)
            if llama_cpp.llama_vocab_is_eog(llama._model.vocab, token):
                break
    return tokens


@cache
def _plain_texts(prompts: tuple[str, ...], temperature: float, n_predict: int) -> list[list[int]]:
    texts = []
    with _target(None, n_predict) as llama:
        for seed, prompt in enumerate(prompts):
            llama.set_seed(seed)
            texts.append(_complete(llama, prompt, n_predict, temp=temperature))
    return texts


def _dictating(text: Sequence[int]) -> LogitsProcessorList:
    tokens = iter(text)

    def leave_one(_: object, logits: npt.NDArray[np.single]) -> npt.NDArray[np.single]:
        logits[next(tokens)] += 1e4
        return logits

    return LogitsProcessorList([leave_one])


def measure(
    prompts: Sequence[str],
    budget: int,
    temperature: float,
    n_predict: int,
    window: int | None = None,
    sources: Sequence[str] = ("dflash",),
) -> tuple[Tally, Tally]:
    """Return the tallies of the other and of the looping outputs. Budget 0 is the first source's chain.

    Every set-up is walked along plain decoding's texts, so that they compare on any backend.
    """
    draft = MODELS / "demo-draft.gguf" if "dflash" in sources else None
    drafter = LlamaTreeDecoding(draft, budget, mtp="mtp" in sources, lookup="lookup" in sources, window=window)
    tallies = Tally(), Tally()
    with _target(drafter, n_predict) as llama:
        for prompt, text in zip(prompts, _plain_texts(tuple(prompts), temperature, n_predict)):
            _complete(llama, prompt, len(text), temp=temperature, logits_processor=_dictating(text))
            tally = tallies[loops(text)]
            tally.outputs += 1
            tally.rounds += drafter.last_stats.rounds
            tally.accepted += drafter.last_stats.accepted
    return tallies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--n-predict", type=int, default=96, help="new tokens per prompt")
    parser.add_argument("--budget", type=int, default=23, help="nodes of the tree")
    parser.add_argument("--window", type=int, help="positions that the draft looks back")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=["dflash"], help="of one tree")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 0.6])
    args = parser.parse_args()

    prompts = [str(prompt) for prompt in read_prompts(MODELS / "demo-prompts.jsonl")]
    for temperature in args.temperatures:
        chains, trees = (
            measure(prompts, budget, temperature, args.n_predict, args.window, args.sources)
            for budget in (0, args.budget)
        )
        for kind, chain, tree in zip(("other", "looping"), chains, trees):
            print(
                f"temperature {temperature}, {kind:7} outputs: chain {chain.tokens_per_round:.2f} ({chain.outputs} "
                f"prompts), tree of {args.budget} {tree.tokens_per_round:.2f} ({tree.outputs} prompts) tokens a round, "
                f"{tree.tokens_per_round / chain.tokens_per_round - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
