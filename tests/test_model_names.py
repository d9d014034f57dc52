"""llama-server finds models and drafts by name: on the hub, as checkpoints, and in a router's folders."""

import contextlib
import os

import demo_models
import httpx
import pytest
from gguf_edit import GGUFFile
from hub import hub as mock_hub
from llamas import prompt
from servers import COMMON, Client, free_port, refusal

from llama_cpp.dflash.bench import server
from llama_cpp.dflash.programs import program_path


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.repositories["lab/Demo-GGUF"] = {"Demo-Q8_0.gguf": demo_models.TARGET}
        hub.repositories["lab/Demo-DFlash-GGUF"] = {"Demo-DFlash-Q8_0.gguf": demo_models.DRAFT}
        yield hub


@contextlib.contextmanager
def start(tmp_path, *arguments):
    log = tmp_path / "server.log"
    with (
        server.running(program_path("llama-server"), [*map(str, arguments), *COMMON], log) as process,
        httpx.Client(base_url=process.url, timeout=120, trust_env=False) as http,
    ):
        yield Client(process, http, log)


def check_drafts(client, **model):
    timings = client.complete(prompt(), **model, **{"speculative.tree_budget": 7})["timings"]
    assert client.http.get("/props", params=model).json()["speculation"]["sources"] == ["dflash", "lookup"]
    assert timings["draft_n_accepted"] >= 12


def test_a_checkpoint_folder_is_converted_once(tmp_path):
    written = []
    for _ in range(2):
        with start(tmp_path, "-m", demo_models.TARGET, "-md", demo_models.draft_checkpoint()) as client:
            check_drafts(client)
            assert " E " not in client.log.read_text()
        (file,) = (tmp_path / "llama" / "dflash").iterdir()
        written.append(file.stat().st_mtime_ns)
    assert written[0] == written[1]


def test_target_and_draft_come_from_the_hub_and_then_from_the_cache(tmp_path, hub):
    hub.repositories["lab/Demo-DFlash"] = {file.name: file for file in demo_models.draft_checkpoint().iterdir()}
    names = ["-hf", "lab/Demo-GGUF", "-md", "lab/Demo-DFlash"]
    with start(tmp_path, *names) as client:
        check_drafts(client)
    hub.requests.clear()
    with start(tmp_path, *names, "--offline") as client:
        check_drafts(client)
    assert not hub.requests


def test_a_draft_repository_beside_a_local_target(tmp_path):
    with start(tmp_path, "-m", demo_models.TARGET, "-hfd", "lab/Demo-DFlash-GGUF") as client:
        check_drafts(client)


def test_nothing_is_fetched_for_a_draft_that_is_off(tmp_path, hub):
    with start(tmp_path, "-m", demo_models.TARGET, "-md", "lab/absent", "--spec-type", "none"):
        assert not hub.requests


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["-hf", "lab/absent"], "'lab/absent': not found at"),
        (["-hf", "lab/absent", "--offline"], "not found in the cache"),
        (["-hf", "lab/Demo-GGUF:Q2_K"], "of that quantisation was not found"),
        (["-hf", "lab/Demo-GGUF", "-hff", "other.gguf"], "'other.gguf' was not found"),
        (["-m", demo_models.TARGET, "-hfd", "lab/absent"], "'lab/absent': not found at"),
        (["-m", demo_models.TARGET, "-md", "lab/absent"], "lab/absent: not found on disk or on the hub"),
        (["-m", demo_models.TARGET, "-md", "lab/Demo-DFlash-GGUF"], "holds no safetensors"),
        (["-m", demo_models.TARGET, "-md", "models/draft.gguff"], "no such file"),
    ],
)
def test_what_is_missing_is_named(arguments, error):
    message = refusal(*arguments)
    assert error in message and "exactly one" not in message


def test_a_hub_that_is_down_is_not_a_missing_model(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    message = refusal("-hf", "lab/Demo-GGUF")
    assert "cannot be reached" in message and "not found" not in message


def test_a_missing_converter_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "llama-dflash, is not on the PATH" in refusal("-m", demo_models.TARGET, "-md", tmp_path)


def test_a_warning_after_the_converters_path_is_not_the_path(monkeypatch, tmp_path):
    converter = tmp_path / "llama-dflash"
    converter.write_text(f"#!/bin/sh\necho '{demo_models.DRAFT}'\necho 'ResourceWarning: unclosed file' >&2\n")
    converter.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with start(tmp_path, "-m", demo_models.TARGET, "-md", tmp_path) as client:
        check_drafts(client)


def test_a_head_in_a_file_of_its_own_is_fetched(tmp_path, hub):
    head = {"mtp-Demo-Q8_0.gguf": demo_models.MTP}
    hub.repositories["lab/Apart-GGUF"] = {"Demo-Q8_0.gguf": demo_models.TARGET} | head
    hub.repositories["lab/Whole-GGUF"] = {"Demo-Q8_0.gguf": demo_models.target_with_mtp()} | head
    for names, fetches in [
        (["lab/Whole-GGUF"], False),
        (["lab/Apart-GGUF"], True),
        (["lab/Apart-GGUF", "--offline"], False),
    ]:
        hub.requests.clear()
        with start(tmp_path, "-hf", *names) as client:
            assert client.sources() == ["mtp", "lookup"]
            assert client.complete(prompt(), **{"speculative.tree_budget": 7})["timings"]["draft_n_accepted"] >= 12
        assert any("mtp-" in path for _, path in hub.requests) == fetches


def test_a_file_without_its_head_says_where_to_get_one(tmp_path):
    with start(tmp_path, "-hf", "lab/Demo-GGUF") as client:
        assert client.sources() == ["lookup"]
        assert "has no MTP head" in client.log.read_text() and "-MTP-GGUF" in client.log.read_text()


def routed(client):
    """Each model's file and its draft's."""

    def file(arguments, *flags):
        return next((arguments[at + 1].split("/")[-1] for at, flag in enumerate(arguments) if flag in flags), None)

    models = {model["id"]: model["status"]["args"] for model in client.http.get("/models").json()["data"]}
    return {name: (file(a, "--model"), file(a, "--model-draft", "--spec-draft-model")) for name, a in models.items()}


def test_the_router_pairs_by_header(tmp_path):
    wide = GGUFFile.load(demo_models.DRAFT)
    wide["dflash.embedding_length"] *= 2
    wide = wide.save(tmp_path / "wide.gguf")
    target, draft, head = demo_models.TARGET, demo_models.DRAFT, demo_models.MTP
    folders = {f"X{i}": {f"X{i}-Q4_K_M.gguf": target, f"X{i}-DFlash-Q8_0.gguf": draft} for i in range(12)}
    folders["head"] = {"a.gguf": head, "b.gguf": target}
    folders["both"] = {"a.gguf": head, "b.gguf": target, "c.gguf": draft}
    folders["foreign"] = {"a.gguf": wide, "b.gguf": target}
    folders["only-a-draft"] = {"a.gguf": draft}
    folders["."] = {"flat.gguf": target, "flat-draft.gguf": draft}
    for folder, files in folders.items():
        (tmp_path / "models" / folder).mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            (tmp_path / "models" / folder / name).symlink_to(file)

    expected = {f"X{i}": (f"X{i}-Q4_K_M.gguf", f"X{i}-DFlash-Q8_0.gguf") for i in range(12)}
    expected |= {"head": ("b.gguf", "a.gguf"), "both": ("b.gguf", "c.gguf"), "foreign": ("b.gguf", None)}
    with start(tmp_path, "--models-dir", tmp_path / "models") as client:
        assert routed(client) == expected | {"flat": ("flat.gguf", "flat-draft.gguf")}
        check_drafts(client, model="X3")


def test_the_router_passes_over_broken_files_and_adapters(tmp_path):
    adapter = GGUFFile("qwen35", {}, {})
    adapter["general.type"], adapter["adapter.type"] = "adapter", "lora"
    whole = demo_models.DRAFT.read_bytes()
    others = {"half": whole[: len(whole) // 2], "head": whole[:1000], "empty": b""}
    others["lora"] = adapter.save(tmp_path / "lora.gguf").read_bytes()
    files = {}
    for kind, content in others.items():
        for name in ("a.gguf", "z.gguf", "dflash-m.gguf"):
            folder = tmp_path / "models" / f"{kind}-{name[0]}"
            folder.mkdir(parents=True)
            (folder / "m.gguf").symlink_to(demo_models.TARGET)
            (folder / name).write_bytes(content)
            files[folder.name] = folder / name

    with start(tmp_path, "--models-dir", tmp_path / "models") as client:
        assert routed(client) == dict.fromkeys(files, ("m.gguf", None))
        assert client.complete(prompt(), model="half-a")["tokens"]
        assert [file for file in files.values() if f"'{file}' is not used" not in client.log.read_text()] == []


def test_the_router_lists_no_cached_draft(tmp_path):
    with start(tmp_path, "-hf", "lab/Demo-GGUF", "-hfd", "lab/Demo-DFlash-GGUF"):
        pass
    assert len(list(tmp_path.glob("*/models--lab--*"))) == 2
    with start(tmp_path) as client:
        assert list(routed(client)) == ["lab/Demo-GGUF:Q8_0"]
