"""llama-server's chat template, tool grammar and reply parser; dflash-chat.h documents each call."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from typing import TYPE_CHECKING, Any

from llama_cpp._internals import require_open
from llama_cpp.llama_cpp import llama_sampler_p_ctypes
from llama_cpp.llama_grammar import LlamaGrammar

from . import _native

if TYPE_CHECKING:
    from llama_cpp import Llama

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "chat_init": (c_void_p, c_void_p, c_char_p),
    "chat_free": (None, c_void_p),
    "chat_has_tools": (c_bool, c_void_p),
    "chat_has_reasoning": (c_bool, c_void_p),
    "reply_init": (c_void_p, c_void_p, c_char_p),
    "reply_free": (None, c_void_p),
    "reply_plan": (c_char_p, c_void_p),
    "reply_sampler": (c_void_p, c_void_p, c_int32),
    "reply_feed": (c_char_p, c_void_p, c_char_p, c_bool),
}


@functools.cache
def _library() -> ctypes.CDLL:
    return _native.declare(_native.library(), _SIGNATURES)


def _checked(result: Any, error: type[Exception] = ValueError) -> Any:
    if result is None:
        raise error(_native.last_error().strip())
    return result


class Template:
    def __init__(self, llama: Llama, source: str) -> None:
        lib = _library()
        with llama._guard.lock:
            require_open(llama.ctx)
            self.handle = _checked(lib.llama_dflash_chat_init(llama.model, source.encode()))
        weakref.finalize(self, lib.llama_dflash_chat_free, self.handle)
        self.has_tools: bool = lib.llama_dflash_chat_has_tools(self.handle)
        self.has_reasoning: bool = lib.llama_dflash_chat_has_reasoning(self.handle)


class Reply:
    def __init__(self, llama: Llama, template: Template, request: Mapping[str, Any]) -> None:
        lib, text = _library(), json.dumps(request, default=_plain).encode()
        with llama._guard.lock:
            require_open(llama.ctx)
            self.handle = _checked(lib.llama_dflash_reply_init(template.handle, text))
        weakref.finalize(self, lib.llama_dflash_reply_free, self.handle)
        plan = json.loads(lib.llama_dflash_reply_plan(self.handle))
        self.prompt: str = plan["prompt"]
        self.stop: list[str] = plan["stop"]
        self.preserved = frozenset[int](plan["preserved"])
        self.has_grammar: bool = plan["has_grammar"]

    def feed(self, pieces: Sequence[tuple[str, int]], is_last: bool) -> Any:
        fed = _library().llama_dflash_reply_feed(self.handle, json.dumps(pieces).encode(), is_last)
        return json.loads(_checked(fed, RuntimeError))


class ToolGrammar(LlamaGrammar):
    """A reply's grammar, for a sampler that looks at the `n_keep` likeliest tokens, or with 0 at all."""

    def __init__(self, reply: Reply, n_keep: int) -> None:
        super().__init__(_grammar="")
        self._reply, self._n_keep = reply, n_keep

    def _init_sampler(self, *_: object) -> Any:
        sampler = _checked(_library().llama_dflash_reply_sampler(self._reply.handle, self._n_keep))
        return ctypes.cast(sampler, llama_sampler_p_ctypes)


def _plain(value: Any) -> Any:
    """Jinja reads attributes too, so a history may hold the `openai` package's objects."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    raise TypeError(f"a chat can hold only what JSON can, not a {type(value).__name__}")
