"""Small random checkpoints, saved by transformers and by the dflash package, and their F32 GGUF files.

Each is made on first use. Targets go through llama.cpp's converter and DFlash drafts through ours.
"""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from gguf import GGMLQuantizationType
from gguf_edit import GGUFFile
from scratch import models_folder

from llama_cpp.dflash.convert import convert
from training import mtp, upstream_converter
from training.corpus import train_tokenizer

LLAMA_CPP = Path(__file__).resolve().parents[1] / "work" / "llama.cpp"
WIDTH, VOCAB_SIZE = 256, 288  # K-quants need rows of 256
MASK = VOCAB_SIZE - 1
WINDOW = 24
CHUNK = 8192  # llama.cpp fixes the size of Llama 4's attention chunks

_SURENESS = 3  # scales a draft's logits: one that is sure of itself grows deep trees
_HEAD_SUFFIX = ".head.gguf"

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
}
_TARGET = {**_COMMON, "num_hidden_layers": 4, "bos_token_id": None, "eos_token_id": VOCAB_SIZE - 2}
_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.25}
_HYBRID = {
    **_TARGET,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {**_PARTIAL_ROPE, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_GEMMA3 = {
    **_TARGET,
    "num_hidden_layers": 7,  # llama.cpp gives every sixth layer full attention
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": _COMMON["head_dim"],
    "pad_token_id": None,
    "tie_word_embeddings": False,  # tied, a random model only repeats its last token
    "rope_parameters": {
        "full_attention": _COMMON["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_GPT_OSS = {
    **_TARGET,
    "sliding_window": WINDOW,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
}
_LLAMA4 = {
    **_TARGET,
    "attention_chunk_size": CHUNK,
    "max_position_embeddings": 2 * CHUNK,
    "num_local_experts": 2,
    "intermediate_size": 32,
    "intermediate_size_mlp": 256,
    "interleave_moe_layer_step": 2,
}
TARGETS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen35": ("Qwen3_5ForCausalLM", {**_HYBRID, "num_hidden_layers": 12}),
    "qwen35-mtp": ("Qwen3_5ForCausalLM", {**_HYBRID, "mtp_num_hidden_layers": 1}),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", {**_HYBRID, **_EXPERTS}),
    "qwen35moe-mtp": ("Qwen3_5MoeForCausalLM", {**_HYBRID, **_EXPERTS, "mtp_num_hidden_layers": 1}),
    "qwen3next": ("Qwen3NextForCausalLM", {**_HYBRID, **_EXPERTS, "rope_parameters": _PARTIAL_ROPE}),
    "qwen3": ("Qwen3ForCausalLM", _TARGET),
    "llama": ("LlamaForCausalLM", _TARGET),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA3),
    "gpt-oss": ("GptOssForCausalLM", _GPT_OSS),  # every other layer is windowed
    "llama4": ("Llama4ForCausalLM", _LLAMA4),
}
# llama.cpp offers no layer's input of the others, so neither DFlash nor EAGLE-3 can draft for them.
READABLE_TARGETS = [family for family in TARGETS if family not in ("gemma3", "llama4")]

_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
_MIXED = {**_WINDOWED, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 1024}
DRAFTS: dict[str, dict[str, Any]] = {
    "full": {},
    "sliding": {**_WINDOWED, "layer_types": ["sliding_attention"] * 3},
    "mixed": _MIXED,
    "mixed-causal": {**_MIXED, "is_causal": True},
    "mixed-not-causal": {**_MIXED, "is_causal": False},
    "mixed-window-off": {"layer_types": _MIXED["layer_types"]},
    "5-features": {"dflash_config": {"target_layer_ids": [1, 3, 5, 7, 9]}},
    "8-features": {"dflash_config": {"target_layer_ids": [0, 1, 3, 4, 6, 7, 9, 10]}},
    "unsorted-features": {"dflash_config": {"target_layer_ids": [7, 2, 2]}},
    "block-8": {"block_size": 8},
    "yarn": {"rope_parameters": _YARN},
    "scaled": {"dflash_config": {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3}},
    "dflash2": {"dflash_config": _SELECTOR},
    "dflash2-mixed": {**_MIXED, "dflash_config": _SELECTOR},
}


@dataclass(frozen=True)
class Model:
    module: Any  # the PyTorch model
    folder: Path
    head: mtp.MTPHead | None = None  # of a Qwen3.5 target

    @property
    def gguf(self) -> Path:
        return self.folder.with_suffix(".gguf")


def _randomize(model: torch.nn.Module, seed: int = 0) -> Any:
    """The libraries' own initial values hide mistakes: norms are 1, attention is flat, recurrent state is erased."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            parameter.copy_(noise * 0.5 - 1.5)
        elif parameter.ndim == 1:
            parameter.add_(noise * 0.2)
        else:
            parameter.copy_(noise * (0.5 if "embed" in name or "base_kernel" in name else parameter.shape[-1] ** -0.5))
    return model


@cache
def _targets() -> dict[str, Model]:
    """All at once, because the converter takes longer to start than to convert."""
    tokenizer = train_tokenizer([Path(json.__file__).read_text(encoding="utf-8")], VOCAB_SIZE)
    models = {}
    jobs: list[list[str | Path]] = []
    for family, (class_name, settings) in TARGETS.items():
        model_class = getattr(transformers, class_name)
        module = _randomize(model_class(model_class.config_class(**copy.deepcopy(settings))))
        head = _randomize(mtp.MTPHead(module), seed=1) if class_name.startswith("Qwen3_5") else None
        models[family] = model = Model(module, models_folder() / family, head)
        module.save_pretrained(model.folder)
        tokenizer.save_pretrained(model.folder)
        job: list[str | Path] = [model.folder, "--outtype", "f32", "--outfile"]
        if head is not None:
            mtp.add_to_checkpoint(model.folder, head.state_dict())
            jobs.append([*job, model.folder.with_suffix(_HEAD_SUFFIX), "--mtp"])
        headless = "linear_num_key_heads" in settings and "mtp_num_hidden_layers" not in settings
        jobs.append([*job, model.gguf, *(["--no-mtp"] if headless else [])])
    upstream_converter.convert(LLAMA_CPP, jobs)
    return models


def target(family: str = "qwen35") -> Model:
    return _targets()[family]


def mtp_beside(family: str = "qwen35") -> Path:
    """A Qwen3.5 family's MTP block alone, for -md. The "-mtp" families hold the same block in their own file too."""
    if target(family).head is None:
        raise ValueError(f"{family} has no MTP block")
    return target(family).folder.with_suffix(_HEAD_SUFFIX)


def with_split_inputs(family: str) -> Path:
    """The target as older converters wrote it, and as most published files are: four DeltaNet inputs, not two."""
    file = GGUFFile.load(target(family).gguf)
    gate_rows = file[f"{file.architecture}.ssm.inner_size"]
    for block in [name.removesuffix("ssm_a") for name in file.tensors if name.endswith("ssm_a")]:
        kind, qkv_gate = file.tensors.pop(f"{block}attn_qkv_gate.weight")
        _, beta_alpha = file.tensors.pop(f"{block}ssm_beta_alpha.weight")
        parts = [*np.split(qkv_gate, [-gate_rows]), *np.split(beta_alpha, 2)]
        for name, part in zip(("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), parts):
            file.tensors[f"{block}{name}.weight"] = (kind, part)
    return file.save(models_folder() / f"{family}-split.gguf")


def new_draft(target_layers: int, **changes: Any) -> DFlashDraftModel:
    settings = {**_COMMON, "num_hidden_layers": 3, "block_size": 16, "num_target_layers": target_layers, **changes}
    extras = {"mask_token_id": MASK, "target_layer_ids": [0, target_layers - 2], **changes.get("dflash_config", {})}
    config = transformers.Qwen3Config(**copy.deepcopy({**settings, "dflash_config": extras}))
    module = _randomize((DFlash2DraftModel if "selector_rank" in extras else DFlashDraftModel)(config))
    module.norm.weight.mul_(_SURENESS)
    return module


@cache
def draft(kind: str = "full", family: str = "qwen35") -> Model:
    module = new_draft(TARGETS[family][1]["num_hidden_layers"], **DRAFTS[kind])
    model = Model(module, models_folder() / f"draft-{kind}-for-{family}")
    module.save_pretrained(model.folder)
    convert(model.folder, target(family).gguf, model.gguf, type="f32", progress=False)
    return model


@cache
def eagle3(family: str = "llama") -> Path:
    """An EAGLE-3 draft that borrows the target's embeddings, and has an output row for two tokens in three."""
    rng, file = np.random.default_rng(0), GGUFFile.load(target(family).gguf)
    draft = GGUFFile("eagle3", {key: value for key, value in file.keys.items() if key.startswith("tokenizer.")}, {})
    layers, heads, kv_heads, head_size = TARGETS[family][1]["num_hidden_layers"], 4, 2, 32
    for key, value in {
        "block_count": 1,
        "context_length": _COMMON["max_position_embeddings"],
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5e4,
        "target_layers": [1, layers // 2, layers - 1],
        "target_hidden_size": WIDTH,
    }.items():
        draft[f"eagle3.{key}"] = value

    draft["general.file_type"] = 0  # all F32

    d2t = np.sort(rng.choice(VOCAB_SIZE, VOCAB_SIZE * 2 // 3, replace=False)).astype(np.int64)
    matrices = {
        "fc": (WIDTH, 3 * WIDTH),
        "output": (len(d2t), WIDTH),
        "blk.0.attn_q": (heads * head_size, 2 * WIDTH),
        **{f"blk.0.attn_{part}": (kv_heads * head_size, 2 * WIDTH) for part in "kv"},
        "blk.0.attn_output": (WIDTH, heads * head_size),
        **{f"blk.0.ffn_{part}": (WIDTH, WIDTH) for part in ("gate", "up", "down")},
    }
    weights = {name: rng.normal(0, shape[1] ** -0.5, shape) for name, shape in matrices.items()}
    weights |= {f"blk.0.{name}": rng.normal(1, 0.2, WIDTH) for name in ("attn_norm", "attn_norm_2", "ffn_norm")}
    weights["output_norm"] = _SURENESS * rng.normal(1, 0.2, WIDTH)
    for name, values in weights.items():
        draft.tensors[f"{name}.weight"] = (GGMLQuantizationType.F32, values.astype(np.float32))
    draft.tensors["d2t"] = (GGMLQuantizationType.I64, d2t)
    return draft.save(models_folder() / f"eagle3-for-{family}.gguf")
