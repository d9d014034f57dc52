"""A draft's config.json, read with the meaning that the `dflash` package gives it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Union

from .json_file import Fields, is_whole, read_object

Setting = Union[bool, int, float, str]

ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel")
MAX_LAYERS = 512  # LLAMA_MAX_LAYERS
USE_UPSTREAM = "try llama.cpp's convert_hf_to_gguf.py"

# Settings of other families' drafts, each with the value at which it changes nothing.
_FOREIGN_SETTINGS = {
    "attention_bias": False,
    "attention_value_scale": 1,
    "hidden_act": "silu",
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "quantization_config": {},
    "rope_is_neox_style": True,
    "sample_from_anchor": False,
    "swa_window_size": 0,
    "use_swa": False,
}


@dataclass(frozen=True)
class Selector:
    """What DFlash2 adds."""

    conv_kernel_size: int
    conv_group_size: int
    rank: int
    top_k: int


@dataclass(frozen=True)
class DraftConfig:
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    block_size: int
    mask_token: int
    target_layers: int | None
    feature_layers: list[int]  # whose outputs the draft reads, counted from 0
    sliding: list[bool]  # by layer
    window: int
    selector: Selector | None
    settings: dict[str, Setting]  # values that only pass through, by GGUF key
    head_rows: int = field(repr=False)  # the repr identifies a conversion, and the weights already imply this

    @classmethod
    def read(cls, path: Path) -> DraftConfig:
        top = Fields(read_object(path), path)
        if "transformer_layer_config" in top:
            top = _from_speculators(top)
        names = top.values.get("architectures")
        if not (isinstance(names, list) and names and names[0] in ARCHITECTURES):
            raise ValueError(
                f"{path} does not describe a DFlash draft: architectures is {names!r:.80}, "
                f"not {' or '.join(ARCHITECTURES)}"
            )
        fields = Fields({**top.values, **top.object("dflash_config")}, path)
        rope = fields.object("rope_scaling") or fields.object("rope_parameters")
        fields = Fields({**fields.values, **rope}, path)
        for key, neutral in _FOREIGN_SETTINGS.items():
            if fields.values.get(key, neutral) != neutral:
                raise ValueError(f"{path}: {key} = {fields.values[key]!r:.80} is not supported; {USE_UPSTREAM}")

        layers, heads = fields.whole("num_hidden_layers"), fields.whole("num_attention_heads")
        if layers > MAX_LAYERS:
            raise fields.error("num_hidden_layers", f"at most {MAX_LAYERS}")
        kv_heads = fields.whole("num_key_value_heads", heads)
        if heads % kv_heads:
            raise fields.error("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        context_length = fields.whole("max_position_embeddings", 32768)
        windowed = fields.flag("use_sliding_window", False)
        return cls(
            layers=layers,
            width=fields.whole("hidden_size"),
            ffn_width=fields.whole("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=fields.whole("head_dim", 128),
            vocab_size=fields.whole("vocab_size"),
            context_length=context_length,
            block_size=fields.whole("block_size", 16, least=2),
            mask_token=fields.whole("mask_token_id", least=0),
            target_layers=fields.whole("num_target_layers") if "num_target_layers" in fields else None,
            feature_layers=_feature_layers(fields, layers),
            sliding=_sliding_layers(fields, layers, windowed),
            # With the window switched off, a "sliding" layer sees the whole context but stays causal in the block.
            window=fields.whole("sliding_window", 4096) if windowed else context_length,
            selector=_selector(fields) if names[0] == "DFlash2DraftModel" or "conv_kernel_size" in fields else None,
            settings={**_rope_settings(fields), **_other_settings(fields)},
            head_rows=fields.whole("draft_vocab_size", fields.whole("vocab_size")),
        )


def _from_speculators(top: Fields) -> Fields:
    """Respell a config of vLLM's speculators library, which nests the sizes and names the layers' inputs."""
    if top.values.get("speculators_model_type", "dflash") != "dflash":
        raise top.error("speculators_model_type", "dflash")
    inputs = top.values.get("aux_hidden_state_layer_ids")
    if not (isinstance(inputs, list) and inputs and all(is_whole(layer, 1) for layer in inputs)):
        raise top.error("aux_hidden_state_layer_ids", "a list of layer numbers from 1 up")
    values = {**Fields(top.object("transformer_layer_config"), top.where).values, **top.values}
    values["target_layer_ids"] = [layer - 1 for layer in inputs]
    values.setdefault("use_sliding_window", "sliding_window" in values)
    if "speculators_model_type" in top:
        values["architectures"] = [ARCHITECTURES[0]]
    if top.flag("sliding_window_non_causal", False):
        values["is_causal"] = False
    return Fields(values, top.where)


def _feature_layers(fields: Fields, layers: int) -> list[int]:
    if "target_layer_ids" in fields or "num_target_layers" not in fields:
        ids = fields.values.get("target_layer_ids")
        if not (isinstance(ids, list) and ids and all(map(is_whole, ids))):
            raise fields.error("target_layer_ids", "a list of layer numbers")
        return ids
    # The default: one for each of the draft's layers, spread evenly from the target's second to its third last.
    depth = fields.whole("num_target_layers", least=3)
    return [depth // 2] if layers == 1 else [round(1 + i * (depth - 4) / (layers - 1)) for i in range(layers)]


def _sliding_layers(fields: Fields, layers: int, windowed: bool) -> list[bool]:
    if "layer_types" not in fields:
        return [windowed and i >= fields.whole("max_window_layers", 28, least=0) for i in range(layers)]
    types, known = fields.values["layer_types"], ("full_attention", "sliding_attention")
    if not (isinstance(types, list) and len(types) == layers and all(kind in known for kind in types)):
        raise fields.error("layer_types", f"a list of {layers} values, each {' or '.join(known)}")
    return [kind == "sliding_attention" for kind in types]


def _selector(fields: Fields) -> Selector:
    keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    selector = Selector(*(fields.whole(key) for key in keys))
    if fields.whole("hidden_size") % selector.conv_group_size:
        raise fields.error("conv_group_size", "a divisor of hidden_size")
    if selector.top_k > fields.whole("vocab_size"):
        raise fields.error("selector_top_k", "at most vocab_size")
    return selector


def _rope_settings(fields: Fields) -> dict[str, Setting]:
    settings: dict[str, Setting] = {"rope.freq_base": fields.positive("rope_theta")}
    kind = fields.values.get("rope_type", fields.values.get("type", "default"))
    if kind not in ("default", "linear", "yarn"):
        raise ValueError(f"{fields.where}: rope scaling {kind!r:.80} is not supported, only linear and yarn")
    if kind != "default":
        settings.update({"rope.scaling.type": kind, "rope.scaling.factor": fields.positive("factor")})
    if kind == "yarn":
        settings["rope.scaling.original_context_length"] = fields.whole("original_max_position_embeddings")
        if "truncate" in fields:
            settings["rope.scaling.yarn_truncate"] = fields.flag("truncate")
        for key, name in (("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow")):
            if key in fields:
                settings[f"rope.scaling.yarn_{name}"] = fields.positive(key)
    return settings


def _other_settings(fields: Fields) -> dict[str, Setting]:
    settings: dict[str, Setting] = {"attention.layer_norm_rms_epsilon": fields.positive("rms_norm_eps", 1e-6)}
    for key, name in (("output_multiplier", "logit_scale"), ("input_embedding_scale", "embedding_scale")):
        if key in fields:
            settings[name] = fields.positive(key)
    if fields.values.get("final_logit_softcapping", 0) != 0:
        settings["final_logit_softcapping"] = fields.positive("final_logit_softcapping")
    for key in ("causal_head", "causal", "is_causal"):  # a later one wins
        if key in fields:
            settings["attention.causal"] = fields.flag(key)
    return settings
