"""Run the rounds of one drafter on one `Llama`: draft and verify, step down the tree, commit."""

from __future__ import annotations

import abc
import ctypes
import os
import time
import warnings
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from llama_cpp import llama_cpp

from . import _native, stats
from .drafters import DraftTree, LlamaDFlashDecoding, LlamaTreeDraftModel, checked_int

if TYPE_CHECKING:
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaDraftModel

Tokens = npt.NDArray[np.intc]


class Verifier(abc.ABC):
    """After `verify`, row 0 of the context's logits is the root's. The rows outlive `commit`."""

    def __init__(self) -> None:
        self.draft_context: llama_cpp.llama_context_p | None = None
        self.draft_file: str | None = None
        self._counters = stats.new_counters()

    @abc.abstractmethod
    def verify(self, history: Tokens, depth_max: int, temp: float) -> None:
        """Draft under the last token of `history`, which is not decoded yet, and score it with all the guesses."""

    @abc.abstractmethod
    def step(self, token: int) -> tuple[int, int]:
        """Go down to the child that holds `token`. Returns its row, or -1, and its token."""

    @abc.abstractmethod
    def commit(self, n_keep: int) -> None:
        """Keep the first `n_keep` nodes of the walk, root included. Does nothing when no round is open."""

    def observe(self, position: int, n_tokens: int, prompt_end: int) -> None:  # noqa: B027
        """Take note of an ordinary decode."""

    def take_counters(self) -> stats.Counters:
        """The statistics gathered since the last call."""
        counters, self._counters = self._counters, stats.new_counters()
        return counters

    def close(self) -> None:  # noqa: B027
        """Free what was loaded."""


class _NativeVerifier(Verifier):
    def __init__(self, llama: Llama, draft_file: str | None, params: _native.Params) -> None:
        super().__init__()
        self._lib = _native.library()
        self.engine = self._lib.llama_dflash_init(llama.ctx, draft_file and os.fsencode(draft_file), params)
        if not self.engine:
            raise ValueError(_native.last_error())
        self.draft_context = self._lib.llama_dflash_draft_context(self.engine)
        self.draft_file = draft_file
        self._reported = stats.new_counters()

    def step(self, token: int) -> tuple[int, int]:
        held = ctypes.c_int32(token)
        return _checked(self._lib.llama_dflash_step(self.engine, held)), held.value

    def commit(self, n_keep: int) -> None:
        _checked(self._lib.llama_dflash_commit(self.engine, n_keep))

    def take_counters(self) -> stats.Counters:
        before, self._reported = self._reported, stats.new_counters()
        self._lib.llama_dflash_get_stats(self.engine, self._reported.ctypes.data)
        return super().take_counters() + self._reported - before

    def close(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            self._lib.llama_dflash_free(engine)


class DFlashVerifier(_NativeVerifier):
    """The engine drafts, grows and verifies."""

    def __init__(self, llama: Llama, drafter: LlamaDFlashDecoding) -> None:
        super().__init__(llama, *_draft_settings(llama, drafter))

    def observe(self, position: int, n_tokens: int, prompt_end: int) -> None:
        if not self._lib.llama_dflash_observe(self.engine, position, n_tokens, prompt_end):
            raise RuntimeError(_native.last_error())

    def verify(self, history: Tokens, depth_max: int, temp: float) -> None:
        _checked(self._lib.llama_dflash_verify(self.engine, history.ctypes.data, len(history), depth_max, temp))


class PythonTreeVerifier(_NativeVerifier):
    """A Python drafter proposes, and the engine verifies. A `LlamaDraftModel`'s guess is a tree of one branch."""

    def __init__(self, llama: Llama, drafter: LlamaDraftModel) -> None:
        params = _native.library().llama_dflash_default_params()
        params.budget = _budget_of(drafter)
        params.lookup = False
        super().__init__(llama, None, params)
        self._drafter, self._n_vocab = drafter, llama.n_vocab()

    def verify(self, history: Tokens, depth_max: int, temp: float) -> None:
        started = time.perf_counter()
        if isinstance(self._drafter, LlamaTreeDraftModel):
            tree = self._drafter.draft_tree(history)
            if not isinstance(tree, DraftTree):
                raise TypeError(f"draft_tree must return a DraftTree, not {type(tree).__name__}")
            tokens, parents = _checked_tokens(tree.tokens, self._n_vocab), np.array(tree.parents, np.intc)
        else:
            tokens = _checked_tokens(self._drafter(history), self._n_vocab)
            parents = np.arange(-1, len(tokens) - 1, dtype=np.intc)
        if not self.engine:
            raise RuntimeError("the draft model was replaced while it drafted")
        _charge(self._counters, "draft", started)
        tree_arguments = tokens.ctypes.data, parents.ctypes.data, len(tokens)
        _checked(self._lib.llama_dflash_verify_tree(self.engine, int(history[-1]), len(history) - 1, *tree_arguments))


class BatchVerifier(Verifier):
    """A chain in an ordinary batch, for attention models on which the engine cannot run trees."""

    def __init__(self, llama: Llama, drafter: LlamaDraftModel) -> None:
        super().__init__()
        self._drafter, self._n_vocab, self._ctx, self._batch = drafter, llama.n_vocab(), llama._ctx, llama._batch
        self._budget = min(_budget_of(drafter), llama.n_batch - 1)
        self._chain: list[int] = []
        self._position = self._row = 0

    def verify(self, history: Tokens, depth_max: int, temp: float) -> None:
        started = time.perf_counter()
        guess = self._guess(history)[: min(depth_max, self._budget)]
        started = _charge(self._counters, "draft", started)
        self._chain, self._position, self._row = [int(history[-1]), *guess.tolist()], len(history) - 1, 0
        self._batch.set_batch(self._chain, n_past=self._position, logits_all=True)
        self._ctx.decode(self._batch)
        _charge(self._counters, "verify", started)

    def step(self, token: int) -> tuple[int, int]:
        if self._chain[self._row + 1 : self._row + 2] != [token]:
            return -1, token
        self._row += 1
        return self._row, token

    def commit(self, n_keep: int) -> None:
        if self._chain:
            self._ctx.kv_cache_seq_rm(-1, self._position + n_keep, -1)
            chain, self._chain = self._chain, []
            self._counters[stats.ROUNDS] += 1
            self._counters[stats.DRAFTED] += len(chain) - 1
            self._counters[stats.ACCEPTED] += max(n_keep - 1, 0)
            self._counters[stats.HISTOGRAM + max(n_keep - 1, 0)] += 1

    def _guess(self, history: Tokens) -> Tokens:
        return _checked_tokens(self._drafter(history), self._n_vocab)


class DFlashChainVerifier(BatchVerifier):
    """The same, for a DFlash draft's top-1 chain."""

    def __init__(self, llama: Llama, drafter: LlamaDFlashDecoding) -> None:
        super().__init__(llama, drafter)
        self._lib = _native.library()
        self.draft_file, params = _draft_settings(llama, drafter)
        self._draft = self._lib.llama_dflash_chain_init(llama.ctx, os.fsencode(self.draft_file), params)
        if not self._draft:
            raise ValueError(_native.last_error())
        self.draft_context = self._lib.llama_dflash_chain_draft_context(self._draft)
        if params.budget > 0:
            self._budget = min(self._budget, params.budget)

    def observe(self, position: int, n_tokens: int, prompt_end: int) -> None:
        if not self._lib.llama_dflash_chain_observe(self._draft, position, n_tokens, prompt_end):
            raise RuntimeError(_native.last_error())

    def commit(self, n_keep: int) -> None:
        if self._chain and n_keep:
            self.observe(self._position, min(n_keep, len(self._chain)), 0)
        super().commit(n_keep)

    def close(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            self._lib.llama_dflash_chain_free(draft)

    def _guess(self, history: Tokens) -> Tokens:
        tokens = np.empty(self._budget, np.intc)
        root = int(history[-1]), len(history) - 1
        return tokens[
            : _checked(self._lib.llama_dflash_chain_propose(self._draft, *root, tokens.ctypes.data, len(tokens)))
        ]


def make_verifier(llama: Llama, drafter: LlamaDraftModel) -> Verifier:
    from llama_cpp import Llama  # which imports this module

    # A Llama and a class are callable too, but not with a text's tokens for a guess.
    if not callable(drafter) or isinstance(drafter, (type, Llama)):
        raise TypeError(
            f"draft_model must be a LlamaDraftModel, not a {type(drafter).__name__}: pass "
            "llama_cpp.dflash.LlamaDFlashDecoding(path) for a DFlash draft, or LlamaPromptLookupDecoding()"
        )
    refusal = _native.library().llama_dflash_refusal(llama.ctx)
    if refusal is None:
        if isinstance(drafter, LlamaDFlashDecoding):
            return DFlashVerifier(llama, drafter)
        return PythonTreeVerifier(llama, drafter)
    if isinstance(drafter, LlamaTreeDraftModel) or llama._is_hybrid or llama._is_recurrent:
        raise ValueError(f"{llama.model_path} cannot run with {type(drafter).__name__}: {refusal.decode()}")
    if isinstance(drafter, LlamaDFlashDecoding):
        warnings.warn(f"{refusal.decode()}; drafting chains instead", stacklevel=2)
        return DFlashChainVerifier(llama, drafter)
    return BatchVerifier(llama, drafter)


def _draft_settings(llama: Llama, drafter: LlamaDFlashDecoding) -> tuple[str, _native.Params]:
    from .resolve import resolve_draft  # brings in the converter's dependencies

    params = _native.library().llama_dflash_default_params()
    params.budget = _native.BUDGET_AUTO if drafter.budget == "auto" else drafter.budget
    params.lookup = drafter.lookup
    params.window = drafter.window or params.window
    params.synth_len = drafter.synth_len or 0.0
    target = llama.model_params
    follow_target = -1 if target.n_gpu_layers else 0
    params.n_gpu_layers = follow_target if drafter.n_gpu_layers is None else drafter.n_gpu_layers
    params.main_gpu = target.main_gpu if target.split_mode == llama_cpp.LLAMA_SPLIT_MODE_NONE else -1
    return os.path.abspath(resolve_draft(drafter.draft, llama.model_path)), params


def _budget_of(drafter: LlamaDraftModel) -> int:
    if isinstance(drafter, LlamaTreeDraftModel):
        return checked_int("budget", drafter.budget, 1, stats.BUDGET_MAX)
    # Prompt lookup, and the many drafters modelled on it, say how long their guesses get.
    length = getattr(drafter, "num_pred_tokens", None)
    return min(max(length, 1), stats.BUDGET_MAX) if isinstance(length, int) else LlamaTreeDraftModel.budget


def _checked_tokens(guess: npt.ArrayLike, n_vocab: int) -> Tokens:
    tokens = np.asarray(guess)
    if tokens.ndim != 1:
        raise ValueError(f"the draft model must give a flat sequence of tokens, not one of shape {tokens.shape}")
    outside = tokens[(tokens < 0) | (tokens >= n_vocab)]
    if len(outside):
        raise ValueError(f"the draft model proposed token {outside[0]}, and the target has {n_vocab} tokens")
    return tokens.astype(np.intc)


def _charge(counters: stats.Counters, stage: str, started: float) -> float:
    now = time.perf_counter()
    counters[stats.STAGE_MICROSECONDS + stats.STAGES.index(stage)] += round(1e6 * (now - started))
    return now


def _checked(result: int) -> int:
    if result == _native.ERROR:
        raise RuntimeError(_native.last_error())
    return result
