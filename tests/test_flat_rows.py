"""Without top-k, a flat row leaves thousands of candidates, which are sorted before the samplers get them."""

import ctypes
import dataclasses

import llamas
import numpy as np
import pytest
from scratch import models_folder

from llama_cpp import _internals, llama_cpp
from llama_cpp.dflash.bench import shapes

VOCAB = 32768


@pytest.fixture
def llama(load, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "flat", dataclasses.replace(shapes.SHAPES["tiny"], model="flat", vocab=VOCAB))
    return load(None, shapes.ensure_models("flat", models_folder())[0], **llamas.SAME_BITS)


@pytest.mark.parametrize("top_p", [0.5, 0.95])
def test_top_p_keeps_what_it_would_of_the_whole_row(llama, top_p):
    candidates = llama_cpp._lib.llama_sampler_candidates
    candidates.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32]
    candidates.restype = llama_cpp.llama_token_data_array

    for token in range(5):
        llama.eval([token])
        row = np.ctypeslib.as_array(llama._ctx.get_logits_ith(-1), (VOCAB,)).copy()
        biases = {int(row.argmax()): -2.0, 7: -np.inf}
        sampler = _internals.LlamaSampler()
        sampler.add_logit_bias(VOCAB, biases)
        sampler.add_top_p(top_p, 1)

        array = candidates(sampler.sampler, llama.ctx, -1)
        assert array.sorted and array.size > 4096
        llama_cpp.llama_sampler_apply(sampler.sampler, ctypes.byref(array))

        row[list(biases)] += np.float32(list(biases.values()))
        order = np.argsort(-row, kind="stable")
        weights = np.exp(row[order].astype(float))
        assert abs(array.size - 1 - np.searchsorted(weights.cumsum(), top_p * weights.sum())) <= 5
        assert [array.data[i].id for i in range(array.size)] == order[: array.size].tolist()
