"""The converter on other libraries' checkpoints, in 4 bits, and when it is killed."""

import json
import subprocess
import sys

import numpy as np
import pytest
import stored
from bare_checkpoint import CONFIG, write_checkpoint, write_target
from gguf_edit import GGUFFile
from safetensors.numpy import save_file

from llama_cpp.dflash import LlamaDFlashDecoding, cli
from llama_cpp.dflash.convert import convert
from llama_cpp.dflash.convert.atomic import replacing
from llama_cpp.dflash.convert.shards import read_shard

SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 4}
HEAD_TOKENS = np.arange(1, 97, 3)


def converted(folder, target, **options):
    convert(folder, target, folder / "draft.gguf", **options)
    return GGUFFile.load(folder / "draft.gguf")


def as_speculators(folder, tensors=(), **changes):
    """The stored checkpoint, as vLLM's speculators library would save it."""
    source = stored.FOLDER / "checkpoint"
    sizes = json.loads((source / "config.json").read_text())
    config = {key: sizes.pop(key) for key in ("architectures", "block_size")}
    config |= {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3], "draft_vocab_size": 99}
    config |= {"mask_token_id": sizes.pop("dflash_config")["mask_token_id"], "transformer_layer_config": sizes}
    del sizes["num_target_layers"]
    (folder / "config.json").write_text(json.dumps(config | changes))
    weights = {
        tensor.name: next(tensor.pieces()).reshape(tensor.shape) for tensor in read_shard(source / "model.safetensors")
    }
    save_file({**weights, "verifier_norm.weight": np.ones(32, "f4"), **dict(tensors)}, folder / "model.safetensors")
    return folder


def cut_head(tokens):
    head = np.random.default_rng(0).standard_normal((len(tokens), 32), "f4")
    return {"d2t": tokens - np.arange(len(tokens)), "t2d": np.isin(np.arange(99), tokens), "lm_head.weight": head}


def test_speculators_format_gives_the_same_draft(tmp_path):
    ours, expected = converted(as_speculators(tmp_path), stored.TARGET), GGUFFile.load(stored.DRAFT)
    assert ours.keys == expected.keys | {"general.name": ours.keys["general.name"]}
    assert all((ours.values(name) == expected.values(name)).all() for name in {*ours.tensors, *expected.tensors})


def test_a_draft_with_a_cut_vocabulary_runs(tmp_path):
    result = converted(as_speculators(tmp_path, cut_head(HEAD_TOKENS), draft_vocab_size=32), stored.TARGET)
    assert result.tensors["d2t"][1].tolist() == HEAD_TOKENS.tolist()
    draft = LlamaDFlashDecoding(tmp_path / "draft.gguf", 63, lookup=False)
    assert stored.answer(stored.load(draft)) == stored.ANSWER
    assert draft.stats.drafted > 0


@pytest.mark.parametrize(
    ("tensors", "changes", "error"),
    [
        ({}, {"draft_vocab_size": 32}, "lacks a tensor d2t"),
        (cut_head(HEAD_TOKENS + 50), {"draft_vocab_size": 32}, "a token of its own"),
        ({}, {"aux_hidden_state_layer_ids": [0, 2]}, "aux_hidden_state_layer_ids"),
        ({}, {"speculators_model_type": "eagle3"}, "must be dflash"),
        ({}, {"sample_from_anchor": True}, "sample_from_anchor"),
    ],
)
def test_speculators_refusals(tmp_path, tensors, changes, error):
    with pytest.raises(ValueError, match=error):
        converted(as_speculators(tmp_path, tensors, **changes), stored.TARGET)


def test_causality_in_other_spellings(tmp_path):
    folder = write_checkpoint(tmp_path / "a", dflash_config={**CONFIG["dflash_config"], "causal_head": True})
    assert converted(folder, write_target(tmp_path / "target.gguf"))["dflash.attention.causal"] is True
    folder = as_speculators(tmp_path, sliding_window_non_causal=True)
    assert converted(folder, stored.TARGET)["dflash.attention.causal"] is False


def test_f16_draws_a_warning_for_dflash2_alone(tmp_path, capsys):
    target = write_target(tmp_path / "target.gguf")
    for settings, is_warned in ((SELECTOR, True), ({}, False)):
        folder = write_checkpoint(tmp_path / "draft", **settings)
        assert cli.main(["convert", str(folder), "--target", str(target), "-o", str(tmp_path / "o"), "--type=f16"]) == 0
        assert ("warning: a DFlash2 draft's activations can overflow F16" in capsys.readouterr().err) == is_warned


def test_q4_k(tmp_path):
    folder = write_checkpoint(tmp_path / "draft", hidden_size=256, **SELECTOR)
    target = write_target(tmp_path / "target.gguf", width=256)
    exact, small = converted(folder, target, type="f32"), converted(folder, target, type="q4_k")
    kinds = {"fc": "Q4_K", "blk.0.attn_output": "Q8_0", "blk.0.ffn_down": "F16", "selector_successor": "Q8_0"}
    assert {name: small.tensors[f"{name}.weight"][0].name for name in kinds} == kinds
    for name in exact.tensors:
        assert np.std(small.values(name) - exact.values(name)) < 0.08, name


def test_q4_k_refuses_what_its_scales_cannot_hold(tmp_path):
    folder = write_checkpoint(tmp_path / "draft", hidden_size=256)
    tensor = read_shard(folder / "model.safetensors")[0]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(np.float32(1e12).tobytes()[2:])
    with pytest.raises(ValueError, match="outside the range of Q4_K"):
        converted(folder, write_target(tmp_path / "target.gguf", width=256), type="q4_k")


def test_a_rerun_clears_away_what_a_kill_left(tmp_path):
    output, source = tmp_path / "draft.gguf", stored.FOLDER / "checkpoint"
    output.write_bytes(b"earlier")
    script = "import os, sys; from llama_cpp.dflash.convert import convert; os.fsync = lambda _: os._exit(9)\n"
    killed = subprocess.run([sys.executable, "-c", script + "convert(*sys.argv[1:])", source, stored.TARGET, output])
    assert killed.returncode == 9 and output.read_bytes() == b"earlier" and len(list(tmp_path.iterdir())) == 2
    with replacing(tmp_path / "other", 0) as in_progress:
        convert(source, stored.TARGET, output)
        assert set(tmp_path.iterdir()) == {output, in_progress}
    assert output.read_bytes().startswith(b"GGUF")
