"""The draft settings of `python -m llama_cpp.server`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding

from .convert.source import is_hub_id
from .drafters import LlamaTreeDecoding

if TYPE_CHECKING:
    from llama_cpp.server.settings import ModelSettings

PROMPT_LOOKUP = "prompt-lookup-decoding"
MTP = "mtp"


def draft_model_from_settings(settings: ModelSettings) -> LlamaDraftModel | None:
    """Loads nothing, so it also serves to refuse bad settings at start, for every model of a config file."""
    name, budget = settings.draft_model, settings.draft_model_budget
    if name is None:
        return None
    if name == PROMPT_LOOKUP:
        return LlamaPromptLookupDecoding(num_pred_tokens=settings.draft_model_num_pred_tokens)
    if name != MTP and not is_hub_id(name) and not os.path.exists(os.path.expanduser(name)):
        raise ValueError(
            f"draft_model {name!r} is not {PROMPT_LOOKUP!r}, {MTP!r}, a file, a folder or a Hugging Face id"
        )
    nodes: Any = int(budget) if str(budget).isdecimal() else budget  # a flag gives it as a string
    return LlamaTreeDecoding(None if name == MTP else name, nodes, mtp=name == MTP)


def wants_all_logits(settings: ModelSettings) -> bool:
    """The server keeps all logits by default, for `logprobs`. With a draft they are kept for those requests alone."""
    return settings.logits_all and (settings.draft_model is None or "logits_all" in settings.model_fields_set)
