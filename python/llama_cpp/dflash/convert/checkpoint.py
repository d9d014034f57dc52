"""A draft's checkpoint: its config, and its tensors under their GGUF names, checked against each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .config import USE_UPSTREAM, DraftConfig
from .shards import StoredTensor, read_shard, shard_paths

# Not weights of the draft: a table that rope recomputes, and what the speculators format keeps for training.
_UNUSED = ("rotary_emb.inv_freq", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")


def layout(config: DraftConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the checkpoint name, GGUF name and shape of each tensor that the config calls for."""
    width, ffn, head = config.width, config.ffn_width, config.head_size
    queries, keys = config.heads * head, config.kv_heads * head
    yield "fc.weight", "fc.weight", (width, width * len(config.feature_layers))
    yield "hidden_norm.weight", "enc.output_norm.weight", (width,)
    yield "norm.weight", "output_norm.weight", (width,)

    layer: list[tuple[str, str, tuple[int, ...]]] = [
        ("input_layernorm.weight", "attn_norm.weight", (width,)),
        ("self_attn.q_proj.weight", "attn_q.weight", (queries, width)),
        ("self_attn.k_proj.weight", "attn_k.weight", (keys, width)),
        ("self_attn.v_proj.weight", "attn_v.weight", (keys, width)),
        ("self_attn.o_proj.weight", "attn_output.weight", (width, queries)),
        ("self_attn.q_norm.weight", "attn_q_norm.weight", (head,)),
        ("self_attn.k_norm.weight", "attn_k_norm.weight", (head,)),
        ("post_attention_layernorm.weight", "ffn_norm.weight", (width,)),
        ("mlp.gate_proj.weight", "ffn_gate.weight", (ffn, width)),
        ("mlp.up_proj.weight", "ffn_up.weight", (ffn, width)),
        ("mlp.down_proj.weight", "ffn_down.weight", (width, ffn)),
    ]
    if selector := config.selector:
        taps, groups = selector.conv_kernel_size, width // selector.conv_group_size
        for theirs, ours in (("attention_conv", "attn_conv"), ("mlp_conv", "ffn_conv")):
            layer.append((f"{theirs}.base_kernel", f"{ours}_base", (2, taps, width)))
            layer.append((f"{theirs}.kernel_projection.weight", f"{ours}_proj.weight", (2 * taps * groups, width)))
        for role in ("predecessor", "successor"):
            codebook = (config.vocab_size, selector.rank)
            yield f"candidate_selector.{role}_codebook.weight", f"selector_{role}.weight", codebook
        yield "candidate_selector.hidden_projection.weight", "selector_hidden.weight", (selector.rank, width)
    for index in range(config.layers):
        for theirs, ours, shape in layer:
            yield f"layers.{index}.{theirs}", f"blk.{index}.{ours}", shape


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: DraftConfig
    tensors: dict[str, StoredTensor]
    head_tokens: np.ndarray | None  # the token of each row of a head that covers part of the vocabulary

    @classmethod
    def read(cls, folder: Path, name: str) -> Checkpoint:
        """Read the config and the shards' headers, but no weights."""
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} is not a checkpoint: it has no config.json")
        if (folder / "mask_embedding.pt").exists():
            raise ValueError(f"{folder} has a mask_embedding.pt, which is not supported; {USE_UPSTREAM}")
        config = DraftConfig.read(folder / "config.json")

        stored: dict[str, StoredTensor] = {}
        for path in shard_paths(folder):
            for tensor in read_shard(path):
                # Published DFlash2 drafts store their codebooks without the suffix.
                key = tensor.name.removeprefix("model.") + (".weight" if tensor.name.endswith("_codebook") else "")
                if key in stored:
                    raise ValueError(f"{folder} holds {key!r:.80} twice, in {stored[key].path.name} and {path.name}")
                if not key.endswith(_UNUSED):
                    stored[key] = tensor

        head_tokens = _head_tokens(stored.pop("d2t", None), config, folder)
        optional = []  # most drafts borrow these two from the target
        if "embed_tokens.weight" in stored:
            optional.append(("embed_tokens.weight", "token_embd.weight", (config.vocab_size, config.width)))
        if "lm_head.weight" in stored or head_tokens is not None:
            optional.append(("lm_head.weight", "output.weight", (config.head_rows, config.width)))
        tensors = {}
        for theirs, ours, shape in [*optional, *layout(config)]:
            if theirs not in stored:
                raise ValueError(f"{folder} lacks the tensor {theirs}, which its config.json calls for")
            tensors[ours] = tensor = stored.pop(theirs)
            if tensor.shape != shape:
                raise ValueError(f"{tensor.path}: {theirs} has shape {tensor.shape}, but config.json implies {shape}")
        if stored:
            raise ValueError(f"{folder} has a tensor that its config.json does not call for: {min(stored)!r:.80}")
        return cls(name, config, tensors, head_tokens)


def _head_tokens(offsets: StoredTensor | None, config: DraftConfig, folder: Path) -> np.ndarray | None:
    """The checkpoint stores how far each row's token lies past the row's number, and llama.cpp the token."""
    if offsets is None and config.head_rows == config.vocab_size:
        return None
    if offsets is None or offsets.shape != (config.head_rows,):
        raise ValueError(f"{folder} lacks a tensor d2t of {config.head_rows} values, which draft_vocab_size calls for")
    tokens = np.arange(config.head_rows) + offsets.integers()
    if tokens.min() < 0 or tokens.max() >= config.vocab_size or len(np.unique(tokens)) < len(tokens):
        raise ValueError(f"{offsets.path}: d2t must give each row a token of its own, under {config.vocab_size}")
    return None if np.array_equal(tokens, np.arange(config.vocab_size)) else tokens
