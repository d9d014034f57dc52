"""The converter against llama.cpp's, on checkpoints that the dflash package saved."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("dflash")

import tiny_models
import torch
from dflash.model import DFlashDraftModel
from gguf_edit import GGUFFile
from safetensors.torch import load_file, save_file

from llama_cpp.dflash.convert import convert
from training import upstream_converter

# llama.cpp's converter drops the causality of sliding layers whose window is off; test_reference.py covers those.
CASES = [(kind, "qwen35", "f32") for kind in tiny_models.DRAFTS if kind != "mixed-window-off"]
CASES += [("dflash2-mixed", "qwen35", type_name) for type_name in ("q8_0", "f16", "bf16")]
CASES += [("full", family, "q8_0") for family in tiny_models.READABLE_TARGETS]


@pytest.fixture(scope="module")
def upstream_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    files = {case: folder / f"{'-'.join(case)}.gguf" for case in CASES}
    jobs = []
    for (kind, family, type_name), path in files.items():
        draft, target = tiny_models.draft(kind, family).folder, tiny_models.target(family).folder
        options = ["--outtype", type_name, "--outfile", path, "--model-name", draft.name]
        jobs.append([draft, "--target-model-dir", target, *options])
    upstream_converter.convert(tiny_models.LLAMA_CPP, jobs)
    return files


def converted(folder, tmp_path, family="qwen35", type_name="f32"):
    convert(folder, tiny_models.target(family).gguf, tmp_path / "ours.gguf", type=type_name)
    return GGUFFile.load(tmp_path / "ours.gguf")


def assert_same_tensors(ours, theirs):
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, (kind, data) in theirs.tensors.items():
        assert ours.tensors[name][0] == kind, name
        assert np.array_equal(ours.tensors[name][1], data), name


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_keys_and_tensors_equal_upstreams(case, upstream_files, tmp_path):
    kind, family, type_name = case
    ours = converted(tiny_models.draft(kind, family).folder, tmp_path, family, type_name)
    theirs = GGUFFile.load(upstream_files[case])
    assert ours.architecture == theirs.architecture
    assert ours.keys == theirs.keys
    assert_same_tensors(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoint(dtype, tmp_path):
    draft = tiny_models.new_draft(12).to(dtype)
    draft.save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    draft.float().save_pretrained(tmp_path / "whole")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_same_tensors(converted(tmp_path / "shards", tmp_path), converted(tmp_path / "whole", tmp_path))


def test_codebooks_named_as_in_published_drafts(tmp_path):
    draft = tiny_models.draft("dflash2")
    folder = shutil.copytree(draft.folder, tmp_path / "draft")
    tensors = load_file(draft.folder / "model.safetensors")
    renamed = {name.replace("_codebook.weight", "_codebook"): values for name, values in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, folder / "model.safetensors")
    assert_same_tensors(converted(folder, tmp_path), GGUFFile.load(draft.gguf))


@pytest.mark.parametrize("layers", [1, 2, 4, 5])
def test_absent_layer_ids_are_the_ones_that_the_package_derives(layers, tmp_path):
    config = tiny_models.new_draft(12, num_hidden_layers=layers).config
    del config.dflash_config["target_layer_ids"]
    draft = DFlashDraftModel(config)
    draft.save_pretrained(tmp_path / "draft")
    assert "target_layer_ids" not in json.loads((tmp_path / "draft" / "config.json").read_text())["dflash_config"]
    assert converted(tmp_path / "draft", tmp_path)["dflash.target_layers"] == [i + 1 for i in draft.target_layer_ids]
