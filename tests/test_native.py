"""The C++ tests that need a model, and the example program."""

import os
import re
import subprocess
from pathlib import Path

import demo_models
import mixtures
import pytest
from servers import EXACT, serve

from llama_cpp.dflash.programs import program_path

BUILD = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(__file__).resolve().parents[1] / "build/wheel/bin")


def run(*command):
    return subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, errors="replace", check=False
    )


@pytest.mark.parametrize(
    ("family", "cases"),
    [
        ("qwen35-mtp", "(?!window|bits).*"),
        ("qwen35moe", "sequences_fa1_unified1|rules"),
        ("qwen3next", "shapes_fa1_unified1|sequences_fa0_unified0|composed_sequences"),
        ("qwen3", "sequences_fa0_unified1"),
        ("llama", "shapes_fa1_unified0|sequences_fa1_unified1|long_fa1_unified1|rules"),
        ("gemma3", "shapes_fa1_unified1|sequences_fa0_unified0|window.*|rules"),
        ("gpt-oss", "sequences_fa1_unified1|window_evictions"),
        ("llama4", "sequences_fa0_unified1"),
    ],
)
def test_every_node_equals_plain_decoding(family, cases):
    tiny_models = pytest.importorskip("tiny_models")
    result = run(BUILD / "test-tree-decode", tiny_models.target(family).gguf, "2e-3", cases)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "largest difference" in result.stdout


@pytest.mark.parametrize(
    ("target", "draft", "cases"),
    [
        ("qwen35-mtp", "own head", ".*"),
        ("qwen35moe-mtp", "own head", "rows.*"),
        ("qwen35", "head beside", "rows.*"),
        ("qwen35moe", "head beside", "rows_of_a_tree"),
        ("llama", "eagle3", ".*"),
        ("qwen35", "eagle3", "rows.*"),
        ("llama", "qwen3", ".*"),
        ("qwen3", "qwen35-mtp", ".*"),
        ("gpt-oss", "gemma3", "rows.*|one_pass"),
    ],
)
def test_a_source_gives_the_rows_of_upstreams_drafter(target, draft, cases):
    tiny_models = pytest.importorskip("tiny_models")
    files = {"own head": lambda _: tiny_models.target(target).gguf, "head beside": tiny_models.mtp_beside}
    files |= {"eagle3": tiny_models.eagle3}
    file = files[draft](target) if draft in files else tiny_models.target(draft).gguf
    result = run(BUILD / "test-tree-sources", tiny_models.target(target).gguf, file, "2e-3", cases)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "largest difference" in result.stdout


def example(*flags, models=None):
    models = models or ["-m", demo_models.target_f32(), "-md", demo_models.DRAFT]
    return run(program_path("llama-speculative-dflash"), *models, "-t", "1", "--no-display-prompt", *EXACT, *flags)


@pytest.fixture(scope="module")
def plain():
    with serve(draft=None) as client:
        yield client


@pytest.mark.parametrize("budget", ["0", "1", "7", "22", "63", "auto"])
@pytest.mark.parametrize("temperature", [0, 0.6])
def test_example_gives_plains_text(plain, budget, temperature):
    prompt = demo_models.prompts()[1]
    sampling = {"temperature": temperature, "seed": 9, "top_k": 20, "top_p": 0.95, "repeat_penalty": 1.1}
    flags = [part for key, value in sampling.items() for part in ("--" + key.replace("_", "-"), value)]

    result = example("-p", prompt, "--no-escape", "-n", 48, "--spec-tree-budget", budget, *flags)

    assert result.returncode == 0, result.stderr
    assert result.stdout == plain.complete(prompt, n_predict=48, **sampling)["content"]
    for part in ("tok/s", "tokens per round", "accepted  rounds", "verify"):
        assert part in result.stderr


@pytest.mark.parametrize("name", mixtures.MIXTURES)
def test_example_runs_every_source(plain, name):
    prompt, mixture = mixtures.REPETITIVE, mixtures.MIXTURES[name]
    flags = ["-p", prompt, "--no-escape", "-n", 32, "--temp", 0, "--spec-tree-budget", 7]

    result = example(*flags, models=["-m", mixture.target(), *mixture.flags()])

    assert result.returncode == 0, result.stderr
    assert result.stdout == plain.complete(prompt)["content"]
    assert f"sources: {' '.join(mixture.sources)}\n" in result.stderr
    assert float(re.search(r"([\d.]+) tokens per round", result.stderr)[1]) > 1


@pytest.mark.parametrize("length", [1, 4.5, 16])
def test_synthetic_walk_has_its_mean_length(length):
    flags = ["--ignore-eos", "--spec-synth-len", length, "--spec-tree-budget", 23]
    result = example("-p", "def", "-n", int(length * 200), "-c", 4096, "--seed", 1, *flags)
    assert float(re.search(r"([\d.]+) tokens per round", result.stderr)[1]) == pytest.approx(length, rel=0.2)
    assert float(re.search(r"([\d.]+) drafted per round", result.stderr)[1]) > 22


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "x", "--spec-tree-budget", "256"], "'auto' or 0 to 255"),
        (["-p", "x", "--spec-tree-budget", "7x"], "'auto' or 0 to 255"),
        (["-p", "x", "--spec-draft-window", "0"], "at least 1"),
        (["-p", "1" * 300, "-c", "256"], "raise -c"),
        (["-p", "x", "--spec-synth-len", "17"], "within [1, 16]"),
        ([], "the prompt is empty"),
        (["-p", "x", "-md", os.devnull], "is not a GGUF file"),
    ],
)
def test_example_names_the_cause(flags, message):
    result = example(*flags)
    assert result.returncode == 1
    assert message in result.stderr
