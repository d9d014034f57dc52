#!/usr/bin/env python3
"""What the rounding of activations costs on trained weights, emulated on a CPU.

Quantises a Llama-like model with ggml, and gives each rounding's mean KL divergence from the same weights with F32
activations. `test-backend-ops -o MMQ_BATCH_EXACT` checks that the CUDA kernel rounds as "ours" does here.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUNDINGS = ("none", "ours", "upstream's CUDA kernels", "one scale per 256")


@dataclass(frozen=True)
class Quantised:
    values: torch.Tensor
    mins: torch.Tensor | None  # what Q4_K takes away from each 32 weights


def quantise(ggml: ctypes.CDLL, weights: torch.Tensor, type: Type) -> Quantised:
    values = np.ascontiguousarray(weights.float().numpy())
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[type]
    blocks = np.empty((values.size // block_values, block_bytes), np.uint8)
    source, target = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(blocks.ctypes.data)
    ggml.ggml_quantize_chunk(int(type), source, target, *map(ctypes.c_int64, (0, *values.shape)), None)
    getattr(ggml, f"dequantize_row_{type.name.lower().replace('_k', '_K')}")(
        target, source, ctypes.c_int64(values.size)
    )
    if type != Type.Q4_K:
        return Quantised(torch.from_numpy(values), None)
    mins = blocks[:, 2:4].view(np.float16).astype(np.float32) * gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])[1]
    return Quantised(torch.from_numpy(values), torch.from_numpy(mins).reshape(len(values), -1))


def to_int8(y: torch.Tensor, run: int, scale_type: torch.dtype) -> torch.Tensor:
    runs = y.unflatten(-1, (-1, run))
    scale = (runs.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return ((runs / scale).round() * scale.to(scale_type)).flatten(-2)


def to_int8_as_ours(y: torch.Tensor) -> torch.Tensor:
    """The scale is rounded up to TF32, and also keeps the sum of 32 magnitudes within 11 bits."""
    runs = y.unflatten(-1, (-1, 32))
    least = torch.maximum(runs.abs().amax(-1, keepdim=True) / 127, runs.abs().sum(-1, keepdim=True) / 2030)
    scale = ((least.clamp_min(1e-30).view(torch.int32) + 0x1FFF) & ~0x1FFF).view(torch.float32)
    return ((runs / scale).round() * scale).flatten(-2)


def to_tf32(x: torch.Tensor) -> torch.Tensor:
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class RoundingLinear(torch.nn.Module):
    """Takes a batch with one entry for each of ROUNDINGS. Only one matrix is ever held in F32."""

    def __init__(self, ggml: ctypes.CDLL, weights: torch.Tensor, type: Type) -> None:
        super().__init__()
        self.quantised = lambda: quantise(ggml, weights, type)

    def forward(self, y: torch.Tensor) -> torch.Tensor:
        x = self.quantised()
        ours = to_int8_as_ours(y[1])
        rounded = [y[0], ours, to_int8(y[2], 32, torch.float16), to_int8(y[3], 256, torch.float32)]
        product = torch.stack(rounded) @ x.values.T
        if x.mins is not None:
            sums = ours.unflatten(-1, (-1, 32)).sum(-1)
            product[1] += sums @ x.mins.T - to_tf32(sums) @ to_tf32(x.mins).T
        return product


def type_of(name: str, mix: str, layers: int) -> Type:
    """The head is Q6_K. In Q4_K_M, so are the values and the down projection of half the layers."""
    if name == "lm_head":
        return Type.Q6_K
    if mix == "iq4_xs":
        return Type.IQ4_XS
    layer, eighth = int(name.split(".")[2]), layers // 8
    favoured = not eighth <= layer < layers - eighth or (layer - eighth) % 3 == 2
    return Type.Q6_K if favoured and name.endswith(("v_proj", "down_proj")) else Type.Q4_K


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="a build's libggml-base")
    parser.add_argument("mix", choices=["q4_k_m", "iq4_xs"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("-n", "--n-tokens", type=int, default=384)
    args = parser.parse_args()

    ggml = ctypes.CDLL(args.library)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            type = type_of(name, args.mix, model.config.num_hidden_layers)
            model.set_submodule(name, RoundingLinear(ggml, module.weight.data, type))

    text = Path(statistics.__file__).read_text("utf-8")[:20000]
    tokens = AutoTokenizer.from_pretrained(args.model)(text).input_ids[-args.n_tokens :]
    exact, *others = model.float()(torch.tensor([tokens] * len(ROUNDINGS))).logits.log_softmax(-1)
    for name, rows in zip(ROUNDINGS[1:], others):
        kl = (exact.exp() * (exact - rows)).sum(-1).mean()
        flips = (exact.argmax(-1) != rows.argmax(-1)).sum()
        print(f"{name}: KL {kl:.2e}, top token differs in {flips} of {len(tokens)}")


if __name__ == "__main__":
    main()
