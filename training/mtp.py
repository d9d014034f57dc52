"""Qwen3.5's multi-token prediction block, which transformers has no class for, and its distillation."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Qwen3_5ForCausalLM
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from training.draft import DEPTH_SCALE, LOOP_WEIGHT, LOWEST_LABEL_TEMPERATURE, Samples
from training.target import run_layers

STEPS = 6
WEIGHTS_FILE = "model.safetensors"


class KeysAndValues:
    """A cache for one attention layer, through which gradients flow."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, _layer: int) -> tuple[Tensor, Tensor]:
        self.keys.append(keys)
        self.values.append(values)
        return torch.cat(self.keys, dim=2), torch.cat(self.values, dim=2)


class MTPHead(nn.Module):
    """One more attention layer of the target's kind, dense or MoE, with the names that Qwen's checkpoints use.

    It reads a token, and the state that predicted that token: the target's, or its own. Both are taken after the final
    norm. The embeddings and the output matrix are the target's.
    """

    def __init__(self, target: Qwen3_5ForCausalLM) -> None:
        super().__init__()
        config, width = target.config, target.config.hidden_size
        index = [layer.block_type for layer in target.model.layers].index("full_attention")
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(target.model.layers[index])(config, index)])
        self.norm = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.norm.load_state_dict(target.model.norm.state_dict())  # the scale that the output matrix expects

    def forward(
        self,
        target: Qwen3_5ForCausalLM,
        tokens: Tensor,
        states: Tensor,
        positions: Tensor,
        cache: KeysAndValues,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return the next states. Without a mask, `tokens` is a whole text, or one token that sees all of the cache."""
        embeddings = self.pre_fc_norm_embedding(target.model.embed_tokens(tokens).float())
        hidden = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(states.float())], dim=-1)).float()
        rotation = target.model.rotary_emb(hidden, positions.expand(3, 1, -1))
        hidden = self.layers[0](hidden, position_embeddings=rotation, attention_mask=mask, past_key_values=cache)
        return self.norm(hidden)


def add_to_checkpoint(folder: Path, head: dict[str, Tensor]) -> None:
    """Put a head's weights into a target's checkpoint, where llama.cpp's converter looks for them."""
    tensors = load_file(folder / WEIGHTS_FILE)
    save_file({**tensors, **{f"mtp.{name}": values for name, values in head.items()}}, folder / WEIGHTS_FILE)


def unroll(head: MTPHead, target: Qwen3_5ForCausalLM, tokens: Tensor, first: int, steps: int) -> tuple[Tensor, Tensor]:
    """Draft along the text from every anchor at once: from position `first`, while `steps` tokens are left.

    Up to its anchor a chain sees the target's states, and after it only its own. Returns the head's logits and the
    target's, both (rows, anchors, steps, vocabulary); [a, s] predicts the token at first + a + s + 1.
    """
    with torch.no_grad():
        target_logits, (last,) = run_layers(target, tokens, [-1])
        before = nn.functional.pad(target.model.norm(last)[:, :-1], (0, 0, 1, 0))  # llama.cpp starts with zeros too

    positions, cache = torch.arange(tokens.shape[1], device=tokens.device), KeysAndValues()
    anchors = positions[first : len(positions) - steps + 1]
    states = [head(target, tokens, before, positions, cache)[:, first : first + len(anchors)]]
    mask = positions <= anchors[:, None]
    for step in range(1, steps):
        mask = torch.cat([mask, anchors == anchors[:, None]], dim=-1)
        states.append(head(target, tokens[:, anchors + step], states[-1], anchors + step, cache, mask[None, None]))
    return target.lm_head(torch.stack(states, dim=2)), target_logits[:, anchors[:, None] + positions[:steps]]


def unrolled_loss(head: MTPHead, target: Qwen3_5ForCausalLM, samples: Samples, batch: int) -> Tensor:
    """Cross-entropy against the target's distributions, with the DFlash draft's labels and weights."""
    device = samples.tokens.device
    rows = torch.randint(len(samples.tokens), (batch,), device=device)
    tokens, looping = samples.tokens[rows], samples.looping[rows]
    logits, teacher = unroll(head, target, tokens, tokens.shape[1] - looping.shape[1], STEPS)

    temperatures = samples.temperatures[rows].clamp_min(LOWEST_LABEL_TEMPERATURE)
    labels = (teacher.float() / temperatures[:, None, None, None]).softmax(-1)
    losses = -(labels * logits.float().log_softmax(-1)).sum(-1)
    by_anchor = (losses * (-torch.arange(STEPS, device=device) / DEPTH_SCALE).softmax(0)).sum(-1)
    weights = 1 - (1 - LOOP_WEIGHT) * looping[:, : by_anchor.shape[1]].float()
    return (by_anchor * weights).sum() / weights.sum()
