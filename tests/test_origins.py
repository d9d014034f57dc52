"""A state goes only into a model that could have made it."""

import errno
import shutil
import struct
import subprocess
import sys

import diskcache
import llamas
import pytest
import stored
import tunes
from gguf_edit import GGUFFile
from servers import serve

from llama_cpp import BaseLlamaCache, LlamaDiskCache, LlamaRAMCache
from llama_cpp.dflash import StateError

TEXT = stored.PROMPT + stored.ANSWER
OTHERS = {
    "weights": lambda: {"model": tunes.fine_tune(stored.TARGET)},
    "LoRA adapters": lambda: {"lora_path": str(tunes.lora(stored.TARGET))},
    "RoPE": lambda: {"rope_freq_scale": 0.25},
}
others = pytest.mark.parametrize("cause", OTHERS)
ages = pytest.mark.parametrize("folder", stored.FOLDERS, ids=lambda folder: folder.name)


def other(load, cause):
    return load(**{"model": stored.TARGET, "n_ctx": 256, **OTHERS[cause]()})


@others
def test_load_state_names_the_cause(load, cause):
    llama = other(load, cause)
    with pytest.raises(StateError, match=f"saved with {cause} .*here"):
        llama.load_state(stored.new_state())
    assert stored.answer(llama) == stored.answer(other(load, cause)) != stored.ANSWER


def test_the_slightest_fine_tune_is_told_apart(load):
    with pytest.raises(StateError, match="saved with weights"):
        load(model=tunes.fine_tune(stored.TARGET, 1e-4)).load_state(stored.new_state())


def test_a_new_name_or_template_is_no_new_model(load, tmp_path):
    model = GGUFFile.load(stored.TARGET)
    model["general.name"], model["tokenizer.chat_template"] = "another", "{{ messages[0].content }}"
    llama = load(model=model.save(tmp_path / "renamed.gguf"))
    llama.load_state(stored.new_state())
    assert stored.continuation(llama) == stored.CONTINUATION


@others
@ages
def test_an_old_state_is_proved(load, cause, folder):
    with pytest.raises(StateError, match="other weights, adapters or RoPE"):
        other(load, cause).load_state(stored.old_state(folder))


def test_an_old_state_that_is_not_finite_leaves_no_trace():
    llama, state = stored.load(flash_attn=False), stored.old_state()
    at = len(state.llama_state) // 8 * 4
    state.llama_state = state.llama_state[:at] + b"\xff" * 64 + state.llama_state[at + 64 :]
    with pytest.raises(StateError, match="not finite"):
        llama.load_state(state)
    assert llamas.complete(llama, "ab") == llamas.complete(stored.load(flash_attn=False), "ab")


class LastState(BaseLlamaCache):
    """A program's own."""

    cache_size, state = 0, None

    def __getitem__(self, key):
        return {True: self.state}[self.state is not None]

    def __contains__(self, key):
        return self.state is not None

    def __setitem__(self, key, value):
        self.state = value


@others
@pytest.mark.parametrize("kind", ["disk", "RAM", "own"])
def test_models_that_share_a_cache_have_their_own_entries(load, cause, kind, tmp_path):
    cache = {"disk": lambda: LlamaDiskCache(str(tmp_path)), "RAM": LlamaRAMCache, "own": LastState}[kind]()
    makers = stored.load, lambda: other(load, cause)
    for make in makers:
        llama = make()
        llama.set_cache(cache)
        assert stored.answer(llama) == stored.answer(make())
    for make in makers:
        llama = make()
        llama.set_cache(cache)
        decoded = llamas.count_decoded(llama)
        assert stored.answer(llama) == stored.answer(make())
        assert decoded[0] == 4 or kind == "own"


@others
@ages
def test_an_old_entry_of_another_model_is_a_miss_and_stays(load, cause, folder, tmp_path):
    cache = LlamaDiskCache(str(shutil.copytree(folder / "disk-cache", tmp_path / "cache")))
    llama, owner = other(load, cause), stored.load()
    llama.set_cache(cache)
    assert stored.continuation(llama) == stored.continuation(other(load, cause))
    owner.set_cache(cache)
    decoded = llamas.count_decoded(owner)
    assert (stored.continuation(owner), decoded[0]) == (stored.CONTINUATION, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_disk_loses_no_reply(tmp_path, monkeypatch, stream):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    llama = stored.load()
    llama.set_cache(LlamaDiskCache(str(tmp_path)))
    monkeypatch.setattr(diskcache.Disk, "_write", fail)
    with pytest.warns(UserWarning, match="No space left"):
        reply = llama.create_completion(stored.PROMPT, max_tokens=stored.N_NEW, temperature=0, stream=stream)
        assert "".join(part["choices"][0]["text"] for part in (reply if stream else [reply])) == stored.ANSWER


def test_a_stock_library_needs_none_of_this(tmp_path):
    import llama_cpp

    for library in llama_cpp.llama_cpp._base_path.glob("lib*"):
        if "dflash" not in library.name:
            (tmp_path / library.name).symlink_to(library)
    code = "import stored; m = stored.load(); m.load_state(stored.new_state()); print(stored.continuation(m))"
    environment = {"LLAMA_CPP_LIB_PATH": str(tmp_path), "PYTHONPATH": str(stored.FOLDER.parents[1])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == stored.CONTINUATION + "\n", done.stderr


def slots(folder, *flags, target=stored.TARGET):
    return serve("--slot-save-path", folder, "-np", "1", *flags, target=target, draft=None)


def act(client, action, name="slot.bin"):
    return client.http.post(f"/slots/0?action={action}", json={"filename": name})


def goes_on(client, **options):
    reply = client.complete(TEXT, n_predict=stored.N_NEW, **options)
    return reply["content"], reply["timings"]["prompt_n"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with slots(folder := tmp_path_factory.mktemp("slots"), "-fa", "on") as client:
        client.complete(stored.PROMPT, n_predict=stored.N_NEW)
        act(client, "save").raise_for_status()
    for old in stored.FOLDERS:
        shutil.copy(old / "slot.bin", folder / old.name)
    return folder


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (lambda: ["-m", tunes.fine_tune(stored.TARGET)], "saved with weights"),
        (lambda: ["--lora", tunes.lora(stored.TARGET)], "saved with LoRA adapters none"),
        (lambda: ["--rope-freq-scale", "0.25"], "saved with RoPE"),
        (lambda: ["-ctk", "f16"], "saved with type_k f32 (here f16)"),
        (lambda: ["-fa", "off"], "saved with flash_attn on (here off)"),
        (lambda: ["-np", "2"], "saved with separate caches 1 (here 2)"),
    ],
)
def test_a_slot_file_names_the_cause(saved, flags, cause):
    with slots(saved, "-fa", "on", *flags()) as client:
        response = act(client, "restore")
        assert response.status_code == 400 and cause in response.text
        assert "No such file" in act(client, "restore", "missing.bin").text
        for old in stored.FOLDERS if cause.split()[2] in ("weights", "LoRA", "RoPE") else ():
            response = act(client, "restore", old.name)
            assert response.status_code == 400 and "other weights, adapters or RoPE" in response.text
        assert goes_on(client)[1] == len(TEXT)


def test_a_slot_file_keeps_to_its_lora_scale(tmp_path):
    def scaled(scale):
        return slots(tmp_path, "--lora-scaled", f"{tunes.lora(stored.TARGET)}:{scale}")

    half = {"lora": [{"id": 0, "scale": 0.5}]}
    with scaled(1) as client:
        want = {}
        for name, options in {"default": {}, "half": half}.items():
            want[name] = goes_on(client, **options)[0]
            act(client, "save", name).raise_for_status()
    assert want["default"] != want["half"]
    with scaled(0.5) as client:
        assert "at scale 1 (here" in act(client, "restore", "default").text
    with scaled(1) as client:
        act(client, "restore", "half").raise_for_status()
        assert goes_on(client, **half) == (want["half"], 4)
        act(client, "restore", "half").raise_for_status()
        assert goes_on(client) == (want["default"], len(TEXT))
        act(client, "restore", "default").raise_for_status()
        assert goes_on(client) == (want["default"], 4)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.95])
def test_an_old_slot_file_that_is_not_finite_spoils_nothing(tmp_path, share):
    data = (stored.FOLDER / "slot.bin").read_bytes()
    at = int(share * data.index(b"SCKP")) // 4 * 4
    (tmp_path / "slot.bin").write_bytes(data[:at] + struct.pack("<f", float("nan")) * 4 + data[at + 16 :])
    with slots(tmp_path) as client:
        assert "not finite" in act(client, "restore").text
        assert client.complete(stored.PROMPT, n_predict=stored.N_NEW)["content"] == stored.ANSWER
