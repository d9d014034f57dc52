"""The C API's lone DFlash draft, for a caller that verifies its own chains. Our Python does not use it."""

from ctypes import CDLL, c_bool, c_char_p, c_int32, c_void_p

import demo_models
import llamas
from mixtures import REPETITIVE

from llama_cpp.dflash import _native

SIGNATURES = {
    "init": (c_void_p, c_void_p, c_char_p, _native.Params),
    "free": (None, c_void_p),
    "draft_context": (c_void_p, c_void_p),
    "observe": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "propose": (c_int32, c_void_p, c_int32, c_int32, c_void_p, c_int32),
}


def test_a_chain_guesses_the_targets_text():
    lib, call = CDLL(_native.library()._name), {}
    for name, (result, *arguments) in SIGNATURES.items():
        call[name] = lib["llama_dflash_chain_" + name]
        call[name].restype, call[name].argtypes = result, arguments

    llama = llamas.load()
    prompt = llama.tokenize(REPETITIVE.encode())
    root, *rest = llamas.generate(llama, prompt, 4)
    llama.reset()

    chain = call["init"](llama.ctx, bytes(demo_models.DRAFT), _native.library().llama_dflash_default_params())
    assert chain, _native.last_error()
    try:
        assert call["draft_context"](chain)
        llama.eval(prompt)
        assert call["observe"](chain, 0, len(prompt), len(prompt)), _native.last_error()
        guesses = (c_int32 * 3)()
        assert call["propose"](chain, root, len(prompt), guesses, 3) == 3
        assert guesses[0] == rest[0]
    finally:
        call["free"](chain)
