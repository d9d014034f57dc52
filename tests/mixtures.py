"""Every kind of source on the F32 demo target, alone and mixed, as flags and as a Python drafter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import demo_models
import llamas
import numpy as np
from gguf import GGMLQuantizationType
from gguf_edit import GGUFFile
from scratch import models_folder
from servers import serve

from llama_cpp.dflash import LlamaTreeDecoding

REPETITIVE = "".join(f"    self.{name} = {name}\n" for name in ("name", "value", "size") * 6) + "    self."


def scrambled(path, norm, name):
    """With its last norm scrambled, a draft is sure of itself and never right."""
    draft = GGUFFile.load(path)
    weights = draft.values(norm)
    signs = np.random.default_rng(0).choice([-1, 1], weights.shape)
    draft.tensors[norm] = (GGMLQuantizationType.F32, (3 * weights * signs).astype(np.float32))
    return draft.save(models_folder() / f"useless-{name}.gguf")


@cache
def useless(kind):
    if kind == "mtp":
        norm = next(name for name in GGUFFile.load(demo_models.MTP).tensors if "shared_head_norm" in name)
        return scrambled(demo_models.MTP, norm, kind)
    if kind == "eagle3":
        return random_eagle3()
    return scrambled({"dflash": demo_models.DRAFT, "draft": demo_models.TARGET}[kind], "output_norm.weight", kind)


@cache
def random_eagle3():
    """It knows nothing, but its 16 tokens are common ones, so some guesses come true."""
    import tiny_models

    target = GGUFFile.load(demo_models.TARGET)
    draft = GGUFFile.load(tiny_models.eagle3("qwen35"))
    draft.keys = {key: value for key, value in draft.keys.items() if not key.startswith("tokenizer.")}
    draft.keys |= {key: value for key, value in target.keys.items() if key.startswith("tokenizer.")}
    draft["eagle3.target_layers"] = [1, 4, 7]

    llama = llamas.load()
    common = sorted(set(llama.tokenize((REPETITIVE + "return _\n(").encode())))[:16]
    llama.close()
    draft.tensors["d2t"] = (GGMLQuantizationType.I64, np.array(common, np.int64))
    draft.tensors["output.weight"] = (GGMLQuantizationType.F32, 0.1 * draft.values("output.weight")[: len(common)])
    return draft.save(models_folder() / "eagle3-for-demo.gguf")


@dataclass(frozen=True)
class Mixture:
    sources: tuple[str, ...]
    draft: Callable | None = None
    own_head: bool = False
    ngram: str | None = None

    def target(self):
        return demo_models.target_with_mtp_f32() if self.own_head else demo_models.target_f32()

    def flags(self):
        types = ",".join(filter(None, ["draft-mtp" if self.own_head else None, self.ngram]))
        flags = ["-md", self.draft()] if self.draft else []
        flags += ["--spec-type", types] if types else []
        flags += ["--spec-ngram-simple-size-n", "3"] if self.ngram else []
        return flags + ([] if "lookup" in self.sources else ["--no-spec-tree-lookup"])

    def serve(self, *flags):
        return serve(*self.flags(), *flags, draft=None, target=self.target())

    def drafter(self, budget, **options):
        options |= {"mtp": self.own_head, "lookup": "lookup" in self.sources, "ngram": self.ngram}
        return LlamaTreeDecoding(self.draft and self.draft(), budget, **options)


MIXTURES = {
    "dflash": Mixture(("dflash",), lambda: demo_models.DRAFT),
    "own head": Mixture(("mtp",), own_head=True),
    "head beside": Mixture(("mtp",), lambda: demo_models.MTP),
    "eagle3": Mixture(("eagle3",), random_eagle3),
    "small hybrid": Mixture(("draft",), lambda: demo_models.TARGET),
    "lookup": Mixture(("lookup",)),
    "ngram": Mixture(("ngram",), ngram="ngram-simple,ngram-cache"),
    "small attention + lookup": Mixture(("draft", "lookup"), lambda: llamas.random_model("llama")),
    "small hybrid + mtp": Mixture(("draft", "mtp"), lambda: demo_models.TARGET, own_head=True),
    "dflash + mtp + ngram + lookup": Mixture(
        ("dflash", "mtp", "ngram", "lookup"), lambda: demo_models.DRAFT, True, "ngram-map-k,ngram-mod,ngram-cache"
    ),
}
