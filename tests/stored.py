"""What earlier releases stored (see fixtures/write.py), and the tiny hybrid that it was stored for."""

import json
import pickle
from pathlib import Path

import llamas

from llama_cpp.dflash import LlamaDFlashDecoding, _states

FOLDER = Path(__file__).resolve().parent / "fixtures" / "ddtree.1"
FOLDERS = (FOLDER, FOLDER.with_name("ddtree.2"))  # the first also has the models
TARGET, DRAFT = FOLDER / "target.gguf", FOLDER / "draft.gguf"
_EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
PROMPT, ANSWER, CONTINUATION = (_EXPECTED[key] for key in ("prompt", "answer", "continuation"))
N_NEW = 16


def draft(**options):
    return LlamaDFlashDecoding(DRAFT, 7, **options)


def load(draft_model=None, **options):
    return llamas.load(draft_model, TARGET, **{"n_ctx": 256, **options})


def old_state(folder=FOLDER):
    """It names its draft by the file's path, which is put right for this checkout."""
    state = pickle.loads((folder / "state.pickle").read_bytes())
    state.session["drafts"] = {str(DRAFT): state.session["drafts"][DRAFT.name]}
    if "drafts_checksum" in state.session:
        state.session["drafts_checksum"] = _states._crc(state.session["drafts"])
    return state


def new_state(draft_model=None, **options):
    llama = load(draft_model, **options)
    assert answer(llama) == ANSWER
    return llama.save_state()


def answer(llama):
    return llamas.complete(llama, PROMPT, max_tokens=N_NEW)


def continuation(llama):
    return llamas.complete(llama, PROMPT + ANSWER, max_tokens=N_NEW)
