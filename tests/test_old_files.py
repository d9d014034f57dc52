"""What an earlier release stored opens whole, and continues with the text that it gave then."""

import shutil

import pytest
import stored
from gguf_edit import GGUFFile
from llamas import count_decoded
from servers import serve

from llama_cpp import LlamaDiskCache
from llama_cpp.dflash.convert import convert

drafts = pytest.mark.parametrize("make_draft", [lambda: None, stored.draft], ids=["plain", "draft"])
ages = pytest.mark.parametrize("folder", stored.FOLDERS, ids=lambda folder: folder.name)


@ages
@drafts
@pytest.mark.filterwarnings("error:the draft's part")
def test_python_state(make_draft, folder):
    llama = stored.load(make_draft())
    llama.load_state(stored.old_state(folder))
    decoded = count_decoded(llama)
    assert stored.continuation(llama) == stored.CONTINUATION
    assert decoded[0] == 1


@ages
def test_python_state_brings_its_checkpoint(folder):
    llama = stored.load()
    llama.load_state(stored.old_state(folder))
    decoded = count_decoded(llama)
    assert stored.answer(llama) == stored.ANSWER
    assert decoded[0] == 4


@ages
@drafts
def test_disk_cache(make_draft, folder, tmp_path):
    llama = stored.load(make_draft())
    llama.set_cache(LlamaDiskCache(str(shutil.copytree(folder / "disk-cache", tmp_path / "cache"))))
    decoded = count_decoded(llama)
    assert stored.continuation(llama) == stored.CONTINUATION
    assert decoded[0] == 1


@ages
@pytest.mark.parametrize("draft", [None, stored.DRAFT], ids=["plain", "draft"])
def test_slot_file(draft, folder, tmp_path):
    shutil.copy(folder / "slot.bin", tmp_path)
    with serve("--slot-save-path", tmp_path, "-np", "1", target=stored.TARGET, draft=draft) as client:
        response = client.http.post("/slots/0?action=restore", json={"filename": "slot.bin"})
        assert response.status_code == 200, response.text
        reply = client.complete(stored.PROMPT + stored.ANSWER, n_predict=stored.N_NEW)
        assert "afresh" not in client.log.read_text(errors="replace")
    assert reply["content"] == stored.CONTINUATION
    assert reply["timings"]["prompt_n"] == 1


def test_converted_draft(tmp_path):
    draft = stored.draft(lookup=False)
    assert stored.answer(stored.load(draft)) == stored.ANSWER
    assert draft.stats.drafted > 0
    convert(stored.FOLDER / "checkpoint", stored.TARGET, tmp_path / "draft.gguf")
    now, then = GGUFFile.load(tmp_path / "draft.gguf"), GGUFFile.load(stored.DRAFT)
    assert now.keys == then.keys
    assert all((now.values(name) == then.values(name)).all() for name in {*now.tensors, *then.tensors})
