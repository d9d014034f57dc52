"""Put the MTP head inside the target's file, as published Qwen3.5 files have it."""

from __future__ import annotations

from pathlib import Path

import gguf


def join_head(target: Path, head: Path, output: Path) -> Path:
    trunk, block = gguf.GGUFReader(target), gguf.GGUFReader(head)
    architecture = trunk.fields["general.architecture"].contents()
    own_keys = {name: field for name, field in block.fields.items() if name.startswith(f"{architecture}.")}

    writer = gguf.GGUFWriter(output, architecture)
    for name, field in {**trunk.fields, **own_keys}.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in [*trunk.tensors, *(tensor for tensor in block.tensors if tensor.name.startswith("blk."))]:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output
