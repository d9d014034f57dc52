"""A request with an image, through a random projector: trees give plain's answer, beside text on other slots."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import demo_models
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf_edit import GGUFFile
from mixtures import MIXTURES
from PIL import Image
from servers import serve

WIDTH, PATCH, TARGET_WIDTH = 64, 16, 256


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    model = GGUFFile("clip", {}, {})
    model["clip.has_vision_encoder"], model["clip.use_gelu"] = True, True
    model["clip.projector_type"] = "qwen3vl_merger"
    vision = {"projection_dim": TARGET_WIDTH, "image_size": 4 * PATCH, "patch_size": PATCH, "spatial_merge_size": 2}
    vision |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1, "attention.head_count": 2}
    vision |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for key, value in vision.items():
        model["clip.vision." + key] = value

    linear = {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (TARGET_WIDTH, 4 * WIDTH), "v.blk.0.attn_qkv": (3 * WIDTH, WIDTH)}
    linear |= {f"v.blk.0.{name}": (WIDTH, WIDTH) for name in ("attn_out", "ffn_up", "ffn_down")}
    linear |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (WIDTH,))
    linear |= {"v.patch_embd": (WIDTH, 3, PATCH, PATCH)}
    shapes = {f"{name}.weight": shape for name, shape in linear.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    shapes |= {"v.patch_embd.weight.1": linear["v.patch_embd"], "v.position_embd.weight": (16, WIDTH)}

    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.tensors[name] = (GGMLQuantizationType.F32, rng.normal(0, 0.3, shape).astype(np.float32))
    return model.save(tmp_path_factory.mktemp("vision") / "mmproj.gguf")


def picture(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 160, 3), np.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("name", ["dflash + mtp + ngram + lookup", "small hybrid"])
def test_answer_with_an_image_equals_plain(projector, name):
    def answers(client):
        marker = client.http.get("/props").json()["media_marker"]
        texts = [f"# {marker}\ndef size(self):\n", f"def first(items): {marker}"]
        prompts = [{"prompt_string": text, "multimodal_data": [picture(seed)]} for seed in (0, 1) for text in texts]
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda p: client.complete(p, n_probs=1), [*prompts, demo_models.prompts()[0]]))

    with serve("--mmproj", projector, "-np", "1", draft=None) as client:
        want = answers(client)
    with MIXTURES[name].serve("--mmproj", projector, "--spec-tree-budget", "7") as client:
        got = answers(client)

    assert [answer["tokens"] for answer in got] == [answer["tokens"] for answer in want]
    assert got[0]["timings"]["draft_n_accepted"] > 0
    first_logprobs = [answer["completion_probabilities"][0]["logprob"] for answer in got]
    assert abs(first_logprobs[1] - first_logprobs[3]) > 1e-3, "the picture must matter"


@pytest.mark.parametrize("name", ["dflash", "eagle3", "small attention + lookup"])
def test_a_chain_without_rope_sections_goes_on_after_an_image(projector, name, tmp_path):
    draft = GGUFFile.load(MIXTURES[name].draft())
    draft.keys = {key: value for key, value in draft.keys.items() if not key.endswith("rope.dimension_sections")}

    def answer(*flags, draft):
        with serve("--mmproj", projector, *flags, draft=draft) as client:
            text = f"# {client.http.get('/props').json()['media_marker']}\ndef size(self):\n"
            return client.complete({"prompt_string": text, "multimodal_data": [picture(0)]})

    got = answer("--spec-tree-budget", "0", draft=draft.save(tmp_path / "draft.gguf"))
    assert got["tokens"] == answer(draft=None)["tokens"]
    assert got["timings"]["draft_n"] > 0
