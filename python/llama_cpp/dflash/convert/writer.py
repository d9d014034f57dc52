"""Write a draft in upstream llama.cpp's GGUF dialect, a piece at a time, replacing the output only when complete."""

from __future__ import annotations

import warnings
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, LlamaFileType
from tqdm import tqdm

from .atomic import replacing
from .checkpoint import Checkpoint
from .config import Setting
from .quantize import byte_size, quantize
from .target import Target

ARCHITECTURE = "dflash"
TYPES = {
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_k": (GGMLQuantizationType.Q4_K, LlamaFileType.MOSTLY_Q4_K_S),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "f32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
}
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def check_type(name: str) -> None:
    if name not in TYPES:
        raise ValueError(f"the type must be one of {', '.join(TYPES)}, not {name!r}")


def _model_keys(draft: Checkpoint, target: Target) -> dict[str, Setting | list[int] | list[bool]]:
    config = draft.config
    keys: dict[str, Setting | list[int] | list[bool]] = {
        "block_count": config.layers,
        "context_length": config.context_length,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "block_size": config.block_size,
        # llama.cpp names a layer's input where the config names the previous layer's output.
        "target_layers": [layer + 1 for layer in config.feature_layers],
        **config.settings,
    }
    if any(config.sliding):
        keys["attention.sliding_window"] = config.window
        keys["attention.sliding_window_pattern"] = config.sliding
    if selector := config.selector:
        keys["conv_kernel_size"] = selector.conv_kernel_size
        keys["conv_group_size"] = selector.conv_group_size
        keys["selector_rank"] = selector.rank
        keys["selector_top_k"] = selector.top_k
    if target.uses_mrope:
        # The draft gets the target's four-part positions, and rotates by the first part alone.
        keys["rope.dimension_sections"] = [config.head_size // 2, 0, 0, 0]
    return keys


def _add_metadata(writer: gguf.GGUFWriter, draft: Checkpoint, target: Target, file_type: LlamaFileType) -> None:
    writer.add_type("model")
    writer.add_name(draft.name.encode(errors="replace").decode())
    writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in _model_keys(draft, target).items():
        writer.add_key_value(f"{ARCHITECTURE}.{key}", value, _VALUE_TYPES[type(value)])
    for key, entry in target.tokenizer.items():
        if key != gguf.Keys.Tokenizer.MASK_ID:
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
    writer.add_mask_token_id(draft.config.mask_token)


def _storage(name: str, shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) != 2:
        return GGMLQuantizationType.F32
    whole_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] == 0
    # A round reads only a few rows of DFlash2's selector, so 4 bits there would cost accuracy and gain no speed.
    if matrix_type == GGMLQuantizationType.Q4_K and (not whole_blocks or name.startswith("selector_")):
        return _storage(name, shape, GGMLQuantizationType.Q8_0)
    return matrix_type if whole_blocks else GGMLQuantizationType.F16


def write_draft(draft: Checkpoint, target: Target, output: Path, type_name: str, progress: bool) -> None:
    check_type(type_name)
    target.check(draft)
    inputs = {target.path, *(tensor.path for tensor in draft.tensors.values())}
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise ValueError(f"the output {output} is one of the inputs")
    if type_name == "f16" and draft.config.selector:
        warnings.warn("a DFlash2 draft's activations can overflow F16; convert to bf16 or q8_0", stacklevel=3)

    matrix_type, file_type = TYPES[type_name]
    plan = [(name, tensor, _storage(name, tensor.shape, matrix_type)) for name, tensor in draft.tensors.items()]
    size = sum(byte_size(tensor.shape, storage) for _, tensor, storage in plan)
    with replacing(output, size) as partial:
        with closing(gguf.GGUFWriter(partial, ARCHITECTURE)) as writer:
            for name, tensor, storage in plan:
                writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), byte_size(tensor.shape, storage), storage)
            if (ids := draft.head_tokens) is not None:
                writer.add_tensor_info("d2t", ids.shape, ids.dtype, ids.nbytes)
            _add_metadata(writer, draft, target, file_type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

        # GGUFWriter takes whole tensors only. The bar shows on a terminal, and stays out of logs.
        bar = tqdm(desc=f"Converting {draft.name}", total=size, unit="B", unit_scale=True, disable=not progress or None)
        with bar, partial.open("ab") as file:
            writer.write_padding(file, file.tell())
            for _, tensor, storage in plan:
                for piece in tensor.pieces():
                    bar.update(file.write(quantize(piece, storage, tensor.name)))
                writer.write_padding(file, file.tell())
            if ids is not None:
                file.write(ids.tobytes())
                writer.write_padding(file, file.tell())
