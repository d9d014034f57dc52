"""Other weights in a model's shape."""

from functools import cache

import numpy as np
from gguf import GGUFWriter
from gguf_edit import GGUFFile
from scratch import models_folder


@cache
def fine_tune(model, size=0.1):
    """Of an F32 model: each matrix of its layers moves by that share of its deviation."""
    tuned, rng = GGUFFile.load(model), np.random.default_rng(0)
    for name, (_, values) in tuned.tensors.items():
        if name.startswith("blk.") and values.ndim == 2:
            values += rng.normal(0, size * values.std(), values.shape).astype(np.float32)
    return tuned.save(models_folder() / f"tuned-{size}-{model.name}")


@cache
def lora(model):
    rng, name, path = np.random.default_rng(0), "blk.0.ffn_down.weight", models_folder() / f"lora-{model.name}"
    rows, columns = GGUFFile.load(model).values(name).shape
    writer = GGUFWriter(path, "qwen35")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    writer.add_tensor(name + ".lora_a", rng.normal(0, 0.2, (4, columns)).astype(np.float32))
    writer.add_tensor(name + ".lora_b", rng.normal(0, 0.2, (rows, 4)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
