"""Run every `sh` and `python` block of the manual, with the demo pair under the file names that the blocks use."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import demo_models
import httpx
import pytest
from servers import free_port, wait_for_port

from llama_cpp.dflash.programs import program_path
from training.corpus import HELD_OUT

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
BIN = Path(sys.executable).parent

# What makes a command small enough for a test.
SMALLER = {
    "-hf unsloth/Qwen3.8-27B-GGUF:Q4_K_M": "-m target-with-mtp.gguf",
    "-c 65536": "-c 4096",
    "-c 131072": "-c 4096",
    "-c 262144": "-c 4096",
    "--shape 27b": "--shape tiny",
    "../llama.cpp/build/bin/llama-server": str(program_path("llama-server")),
    'pip install ".': f'pip install --dry-run --no-build-isolation "{ROOT}',
    "$EDITOR": "echo // >>",
    "commit -a": "-c user.name=Tester -c user.email=tester@example.invalid commit -a -m Edit",
    # the variable makes the stand-in for the baseline draft chains
    "llama-dflash bench": "LLAMA_ARG_SPEC_TREE_BUDGET=0 llama-dflash bench -n 8 --repeats 1 --server-args='-t 1 -tb 1'",
    "training.corpus": "training.corpus --library library",
    "training.train": "training.train --shrink 4096 --new-tokens 32"
    " --target-seconds 1 --writing-seconds 1 --draft-seconds 1 --mtp-seconds 1",
}
# ci/test.sh is what runs this file, and it runs ci/demo.sh first.
RUN_BY_CI = ("ci/demo.sh", "ci/test.sh")
SERVERS = ("llama-server", "python -m llama_cpp.server", "ggml-rpc-server")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in PAGES if blocks(page, language)]


@pytest.fixture
def folder(tmp_path):
    for name in ("target.gguf", *(f"Qwen3.5-{file}_K_M.gguf" for file in ("27B-Q4", "27B-Q3", "35B-A3B-Q4"))):
        shutil.copy(demo_models.TARGET, tmp_path / name)
    shutil.copy(demo_models.DRAFT, tmp_path / "draft.gguf")
    (tmp_path / "small.gguf").symlink_to(demo_models.TARGET)
    (tmp_path / "target-with-mtp.gguf").symlink_to(demo_models.target_with_mtp_f32())
    shutil.copytree(demo_models.draft_checkpoint(), tmp_path / "z-lab/Qwen3.5-27B-DFlash")  # a path wins over a hub id
    (tmp_path / "prompts.jsonl").write_text(demo_models.PROMPTS.read_text("utf-8").splitlines()[0], "utf-8")
    return tmp_path


def add_checkout(folder, page):
    """What the pages for developers work on. Whatever they write to is a copy."""
    for name in ("ci", "engine", "examples", "patches", "python", "tests", "tools", "training"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    run(["git", "init", "--quiet"], folder)
    (folder / "build").mkdir()
    (folder / "build/wheel").symlink_to(ROOT / "build/wheel")
    if page.stem == "demo-models":
        (folder / "work").symlink_to(ROOT / "work")
        (folder / "library").mkdir()
        stdlib = Path(sysconfig.get_path("stdlib"))
        for module in stdlib.glob("[a-i]*.py"):
            shutil.copy(module, folder / "library")
        for name in HELD_OUT:  # short, since all of it is scored
            shutil.copy(stdlib / "genericpath.py", folder / f"library/{name}.py")


def environment(folder, **variables):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return {
        **os.environ,
        "PATH": path,
        "LLAMA_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "LLAMA_ARG_THREADS": "1",
        **variables,
    }


def run(command, folder, **variables):
    env = environment(folder, **variables)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace", timeout=600)
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_blocks(page, folder):
    run([sys.executable, "-c", "\n".join(blocks(page, "python"))], folder)


def test_the_manuals_source_compiles(tmp_path):
    (tmp_path / "echo.cpp").write_text(blocks(ROOT / "docs" / "contributing.md", "cpp")[0], "utf-8")
    folders = [ROOT / "work/llama.cpp" / name for name in ("common/spec/sources", "common", "include", "ggml/include")]
    run(["c++", "-std=c++17", "-fsyntax-only", *(f"-I{folder}" for folder in folders), "echo.cpp"], tmp_path)


@contextlib.contextmanager
def server(command, folder, port):
    address = {"HOST": "127.0.0.1", "PORT": str(port), "LLAMA_ARG_PORT": str(port)}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            ["bash", "-c", command],
            cwd=folder,
            env=environment(folder, **address),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            wait_for_port(port, process)
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def check_answer(port, process):
    request = {"prompt": "def add(a, b):", "max_tokens": 4}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http:
        while (response := http.post("/v1/completions", json=request)).status_code == 503:  # still loading
            assert process.poll() is None
    assert response.json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_blocks(page, folder):
    if page.stem in ("contributing", "demo-models"):
        add_checkout(folder, page)

    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    for port in set(re.findall(r"\b500\d\d\b", text)):
        text = text.replace(port, str(free_port()))
    for large, small in SMALLER.items():
        text = text.replace(large, small)

    with contextlib.ExitStack() as background:
        for command in text.splitlines():
            if command.startswith(RUN_BY_CI):
                continue
            if command.startswith("ggml-rpc-server"):
                port = int(re.search(r"-p (\d+)", command)[1])
                background.enter_context(server(command.replace("&", ""), folder, port))
            elif command.startswith(SERVERS):
                port = free_port()
                with server(command, folder, port) as process:
                    check_answer(port, process)
            else:
                run(["bash", "-c", command], folder)
