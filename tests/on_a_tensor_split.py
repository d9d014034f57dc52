"""Run by test_devices.py with a target, a draft and RPC endpoints: a backend stays registered for life."""

import ctypes
import sys

import llamas
import numpy as np
import pytest
from llamas import Oracle, generate

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp.dflash import LlamaDFlashDecoding, LlamaTreeDecoding
from llama_cpp.llama_speculative import LlamaDraftModel

target, draft, *endpoints = sys.argv[1:]
START, F16 = [5, 6, 7, 8], llama_cpp.GGML_TYPE_F16

ggml, rpc = (load_shared_library(name, llama_cpp.llama_cpp._base_path) for name in ("ggml", "ggml-rpc"))
rpc.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
for endpoint in endpoints:
    ggml.ggml_backend_register(ctypes.c_void_p(rpc.ggml_backend_rpc_add_server(endpoint.encode())))


def run(drafter):
    split = {"split_mode": llama_cpp.LLAMA_SPLIT_MODE_TENSOR, "n_gpu_layers": -1, "flash_attn": True}
    llama = llamas.load(drafter, target, type_k=F16, type_v=F16, n_ctx=256, **split)
    tokens = generate(llama, START, 13)
    llama.close()
    return tokens


expected = run(None)


class HalfRight(LlamaDraftModel):
    def __call__(self, input_ids, /, **kwargs):
        truth = (START + expected)[len(input_ids) :]
        return np.array([*truth[:2], *(token ^ 1 for token in truth[2:4])])


own = HalfRight()
assert run(own) == expected
assert own.stats.histogram == (0, 0, 4)

for drafter in (LlamaTreeDecoding(target, 3, n_gpu_layers=0), LlamaDFlashDecoding(draft, 3)):
    with pytest.warns(UserWarning, match="split mode 'tensor'; drafting chains instead"):
        assert run(drafter) == expected
    assert drafter.stats.drafted == 3 * drafter.stats.rounds
    assert drafter.stats.accepted > 0 or isinstance(drafter, LlamaDFlashDecoding)

with pytest.raises(ValueError, match="Oracle: trees do not support split mode 'tensor'"):
    run(Oracle([], 1))
