"""Load the demo's GGUF files back into PyTorch: the inverse of training.export, up to Q8_0's rounding.

As a program, it writes the target's and the draft's checkpoints, to which training.train then adds only an MTP head.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gguf
import torch
from dflash.model import DFlashDraftModel
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3_5ForCausalLM

from training.draft import new_draft
from training.mtp import MTPHead
from training.target import new_target

_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_HEAD_MODULES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def _tensors(reader: gguf.GGUFReader) -> dict[str, Tensor]:
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}


def _checkpoint_name(name: str) -> str:
    module = name.removesuffix(".weight")
    if not module.startswith("blk."):
        return f"{_MODULES[module]}.weight"
    _, layer, module = module.split(".")
    return f"layers.{layer}.{_MODULES[module]}.weight"


def _delta_net(tensors: dict[str, Tensor], block: str, key_heads: int, key_width: int) -> dict[str, Tensor]:
    """Take one DeltaNet layer's tensors out of `tensors`."""

    def regroup(values: Tensor, heads: int) -> Tensor:
        # llama.cpp gives value head h the key head h % key_heads; transformers keeps each key head's values together.
        return values.unflatten(0, (heads // key_heads, key_heads, -1)).transpose(0, 1).flatten(0, 2)

    def take(name: str) -> Tensor:
        return tensors.pop(block + name)

    beta, alpha = take("ssm_beta_alpha.weight").chunk(2)
    projections, conv, heads = take("attn_qkv_gate.weight"), take("ssm_conv1d.weight"), len(beta)
    values, gates = projections[2 * key_width :].chunk(2)
    return {
        "in_proj_qkv.weight": torch.cat([projections[: 2 * key_width], regroup(values, heads)]),
        "in_proj_z.weight": regroup(gates, heads),
        "in_proj_b.weight": regroup(beta, heads),
        "in_proj_a.weight": regroup(alpha, heads),
        "conv1d.weight": torch.cat([conv[: 2 * key_width], regroup(conv[2 * key_width :], heads)])[:, None],
        "A_log": regroup(-take("ssm_a"), heads).log(),
        "dt_bias": regroup(take("ssm_dt.bias"), heads),
        "norm.weight": take("ssm_norm.weight"),
        "out_proj.weight": regroup(take("ssm_out.weight").T, heads).T,
    }


def restore_pair(target_path: Path, draft_path: Path) -> tuple[Qwen3_5ForCausalLM, DFlashDraftModel]:
    target_file, draft_file = gguf.GGUFReader(target_path), gguf.GGUFReader(draft_path)
    tensors = _tensors(target_file)
    target = new_target(len(tensors["token_embd.weight"]), target_file.fields[gguf.Keys.Tokenizer.EOS_ID].contents())
    state = {}
    for index, layer in enumerate(target.model.layers):
        if mixer := getattr(layer, "linear_attn", None):
            for name, values in _delta_net(tensors, f"blk.{index}.", mixer.num_k_heads, mixer.key_dim).items():
                state[f"layers.{index}.linear_attn.{name}"] = values
    for name, values in tensors.items():
        state[_checkpoint_name(name)] = values - 1 if "norm" in name else values  # Qwen3.5 scales by 1 + weight
    target.model.load_state_dict(state)

    draft = new_draft(target, draft_file.fields[gguf.Keys.Tokenizer.MASK_ID].contents())
    draft.load_state_dict({_checkpoint_name(name): values for name, values in _tensors(draft_file).items()})
    return target.eval().requires_grad_(False), draft.eval().requires_grad_(False)


def restore_head(target: Qwen3_5ForCausalLM, path: Path) -> MTPHead:
    block, state = f"blk.{target.config.num_hidden_layers}.", {}
    for name, values in _tensors(gguf.GGUFReader(path)).items():
        if name.startswith(block):
            module = name.removeprefix(block).removesuffix(".weight")
            module = _HEAD_MODULES.get(module) or f"layers.0.{_MODULES[module]}"
            state[f"{module}.weight"] = values - 1 if "norm" in name else values
    head = MTPHead(target)
    head.load_state_dict(state)
    return head.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder that training.corpus wrote")
    parser.add_argument("models", type=Path, help="the folder that training.export wrote")
    parser.add_argument("checkpoints", type=Path, help="folder to write")
    args = parser.parse_args()

    target_path, tokenizer = args.models / "demo-target.gguf", PreTrainedTokenizerFast.from_pretrained(args.corpus)
    vocabulary = gguf.GGUFReader(target_path).fields[gguf.Keys.Tokenizer.LIST].contents()
    if vocabulary != tokenizer.convert_ids_to_tokens(range(len(tokenizer))):
        parser.error(f"{args.corpus} has another vocabulary than {target_path}: make it from the same library")
    target, draft = restore_pair(target_path, args.models / "demo-draft.gguf")
    target.save_pretrained(args.checkpoints / "target")
    tokenizer.save_pretrained(args.checkpoints / "target")
    draft.save_pretrained(args.checkpoints / "draft")


if __name__ == "__main__":
    main()
