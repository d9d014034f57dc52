"""The converter on files as people save, damage and mix them up."""

import argparse
import errno
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from bare_checkpoint import CONFIG, write_checkpoint, write_target
from gguf import GGMLQuantizationType
from gguf_edit import GGUFFile

from llama_cpp.dflash import convert as command
from llama_cpp.dflash.convert import convert, shards


class Files:
    def __init__(self, root):
        self.draft = write_checkpoint(root / "my drafts" / "drâft 1")
        self.config, self.weights = self.draft / "config.json", self.draft / "model.safetensors"
        self.target = write_target(root / "my target.gguf")
        self.output = root / "out put" / "draft.gguf"
        self.output.parent.mkdir()

    def convert(self, **options):
        convert(self.draft, self.target, self.output, **options)
        return self.output.read_bytes()

    def refusal(self, **options):
        self.output.write_bytes(b"earlier")
        with pytest.raises((ValueError, OSError)) as caught:
            self.convert(**options)
        assert "\n" not in str(caught.value)
        assert [path.read_bytes() for path in self.output.parent.iterdir()] == [b"earlier"]
        return str(caught.value)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_command_line(files, capsys):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert (
        command.run(parser.parse_args([str(files.draft), "--target", str(files.target), "-o", str(files.output)])) == 0
    )
    assert str(files.output) in capsys.readouterr().out
    result = GGUFFile.load(files.output)
    assert result["dflash.rope.freq_base"] == 1e7
    assert result["dflash.attention.sliding_window_pattern"] == [True, False]
    assert result.tensors["blk.0.ffn_up.weight"][0] == GGMLQuantizationType.Q8_0
    assert result.tensors["blk.0.ffn_down.weight"][0] == GGMLQuantizationType.F16  # rows of 48 are not whole blocks


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(files, encoding):
    clean = files.convert()
    files.config.write_bytes(("\r\n" + files.config.read_text().replace("\n", "\r\n\r\n") + "\r\n").encode(encoding))
    assert files.convert() == clean


def test_a_file_in_the_folder_names_the_checkpoint(files):
    clean = files.convert()
    files.draft = files.weights
    assert files.convert() == clean


def test_renamed_weights_beside_a_macos_sidecar(files):
    clean = files.convert()
    files.weights.rename(files.draft / "draft.safetensors")
    (files.draft / "._draft.safetensors").write_bytes(b"\0\5\26\7")
    assert files.convert() == clean


def test_pieces_add_up_to_the_whole(files, monkeypatch):
    clean = files.convert()
    monkeypatch.setattr(shards, "_PIECE_VALUES", 170)
    assert files.convert() == clean


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "does not describe a DFlash draft"),
        ({"architectures": ["DFlash2DraftModel"]}, "lacks conv_kernel_size"),
        ({"rope_theta": None}, "lacks rope_theta"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope scaling 'llama3' is not supported"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "lacks mask_token_id"),
        ({"dflash_config": {"target_layer_ids": [0, 2], "mask_token_id": 8}}, "mask_token_id is 8, of 8 tokens"),
        ({"dflash_config": {"target_layer_ids": [0, 4], "mask_token_id": 7}}, "layer 4, and the target's last is 3"),
        ({"dflash_config": {"target_layer_ids": [-1, 2], "mask_token_id": 7}}, "target_layer_ids must be"),
        ({"block_size": 0}, "block_size must be a whole number from 2"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "at most 512"),
        ({"layer_types": ["full_attention"]}, "a list of 2 values"),
        ({"attention_bias": True}, "attention_bias = True is not supported"),
        ({"intermediate_size": 64}, "has shape (48, 32), but config.json implies (64, 32)"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks the tensor layers.2."),
        ({"num_hidden_layers": 1, "layer_types": None}, "does not call for: 'layers.1."),
    ],
)
def test_wrong_config(files, changes, expected):
    files.config.write_text(json.dumps({**CONFIG, **changes}))
    assert expected in files.refusal()


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        ("config", lambda data: b"", "is empty"),
        ("config", lambda data: data[:100], "not valid JSON"),
        ("config", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config", lambda data: data + b" " * (17 << 20), "too large"),
        ("weights", lambda data: b"", "is empty"),
        ("weights", lambda data: data[:100], "is truncated"),
        ("weights", lambda data: data[:-1], "is truncated"),
        ("weights", lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        ("weights", lambda data: b"version 1\noid sha256:00\n", "git lfs pull"),
        ("weights", lambda data: data.replace(b'"BF16"', b'  "I8"'), "must be F32, F16 or BF16"),
        ("weights", lambda data: data[:-2] + b"\xc0\x7f", "NaN"),
        ("weights", lambda data: data[:-2] + b"\x00\x70", "outside the range of F16"),
        ("target", lambda data: b"", "is empty"),
        ("target", lambda data: data[:200], "is truncated"),
        ("target", lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
    ],
)
def test_damaged_file(files, name, damage, expected):
    path = getattr(files, name)
    path.write_bytes(damage(path.read_bytes()))
    assert expected in files.refusal()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"width": 64}, "hidden_size is 32, and the target has 64"),
        ({"layers": 8}, "num_target_layers is 4, and the target has 8"),
        ({"vocab_size": 9}, "vocab_size is 8, and the target has 9"),
    ],
)
def test_draft_of_another_target(files, shape, expected):
    write_target(files.target, **shape)
    assert expected in files.refusal()


def test_mixed_up_arguments(files, tmp_path):
    with pytest.raises(ValueError, match="is one of the inputs"):
        convert(files.draft, files.target, files.target)
    with pytest.raises(ValueError, match="must be an ordinary file"):
        convert(files.draft, files.target, tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        convert(files.draft, files.target, tmp_path / "nowhere" / "out.gguf")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        convert(files.target, files.target, files.output)
    assert "q8_0, q4_k, bf16, f16, f32" in files.refusal(type="q2_k")
    files.target.write_bytes(files.convert())
    assert "is a draft" in files.refusal()


def test_missing_shard(files):
    index = {"weight_map": {"fc.weight": "model.safetensors", "norm.weight": "part 2.safetensors"}}
    (files.draft / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks part 2.safetensors" in files.refusal()


def test_disk_too_small_from_the_start(files, monkeypatch):
    usage = shutil.disk_usage(files.output.parent)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "0 MiB free" in files.refusal()


@pytest.mark.parametrize("limit", [100, 10_000], ids=["in the header", "in the weights"])
def test_space_runs_out_while_writing(files, limit):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        message = files.refusal()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"Errno {errno.EFBIG}" in message and str(files.output) in message


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streams_and_needs_no_torch(files):
    write_checkpoint(files.draft, zeros=True, intermediate_size=1 << 19)  # 192 MiB, in matrices of 64 MiB as float32
    script = (
        "import sys; from llama_cpp.dflash.convert import convert\n"
        "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "before = peak(); convert(*sys.argv[1:]); print(peak() - before, 'torch' in sys.modules)"
    )
    arguments = [sys.executable, "-c", script, files.draft, files.target, files.output]
    kibibytes, torch_loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert int(kibibytes) < 60 << 10
    assert torch_loaded == "False"
    files.output.unlink()


def mutated_bytes(data, end, rng):
    start = rng.randrange(end)
    noise = rng.choice([b"", b"\0" * 4, b"\xff" * 8, b"9", b"-", b"\t", b"\n", rng.randbytes(1)])
    return data[:start] + noise + data[start + rng.choice([len(noise)] * 4 + [1, len(data)]) :]


def mutated_json(value, rng):
    if value and isinstance(value, (dict, list)) and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated_json(value[key], rng)
        return value
    return rng.choice([None, True, -1, 0, 1, 2**31, 10**400, 0.5, np.nan, "", "a\nb", "../x", [], [[]], {}, {"a": 1}])


@pytest.mark.parametrize("part", ["config", "index", "weights", "target"])
def test_fuzzed_input_converts_or_is_refused_in_one_line(files, part):
    scaling = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 64, "beta_fast": 8, "truncate": False}
    write_checkpoint(files.draft, rope_scaling=scaling, is_causal=True, final_logit_softcapping=30)
    files.index = files.draft / "model.safetensors.index.json"
    files.index.write_text(json.dumps({"weight_map": {"fc.weight": "model.safetensors"}}))
    path, rng, refused = getattr(files, part), random.Random(0), 0
    clean = path.read_bytes()
    end = 8 + int.from_bytes(clean[:8], "little") if part == "weights" else len(clean)
    for _ in range(400):
        if part == "target" or rng.random() < 0.5:
            path.write_bytes(mutated_bytes(clean, end, rng))
        elif part == "weights":
            header = json.dumps(mutated_json(json.loads(clean[8:end]), rng)).encode()
            path.write_bytes(len(header).to_bytes(8, "little") + header + clean[end:])
        else:
            path.write_text(json.dumps(mutated_json(json.loads(clean), rng)))
        try:
            files.convert()
        except ValueError as error:
            refused += 1
            assert "\n" not in str(error)
            assert files.draft.name in str(error) or files.target.name in str(error)
    assert 100 < refused < 400
    assert list(files.output.parent.iterdir()) == [files.output]
