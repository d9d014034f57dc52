"""Ordinary mistakes in Python get an error that names them, and odd mixes of settings work."""

import json
import math
import threading

import llamas
import numpy as np
import pytest
import stored

import llama_cpp
from llama_cpp import LlamaGrammar, LlamaTokenizer
from llama_cpp.dflash import LlamaDFlashDecoding

drafts = pytest.mark.parametrize("make_draft", [lambda: None, stored.draft], ids=["plain", "draft"])


def test_a_closed_model_says_so():
    llama = stored.load(stored.draft(), embedding=True)
    tokenizer, state = llama.tokenizer(), llama.save_state()
    assert stored.answer(llama) == stored.ANSWER
    llama.close()
    calls = {"__call__": ["abc"], "tokenize": [b"abc"], "detokenize": [[1]], "embed": ["abc"], "eval": [[1]]}
    calls |= {"create_chat_completion": [[]], "load_state": [state], "save_state": [], "sample": [], "reset": []}
    calls |= {name: [] for name in ("n_ctx", "n_embd", "n_vocab", "pooling_type", "token_bos", "token_eos", "token_nl")}
    for name, arguments in calls.items():
        with pytest.raises(RuntimeError, match="this Llama has been closed"):
            getattr(llama, name)(*arguments)
    with pytest.raises(RuntimeError, match="this Llama has been closed"):
        tokenizer.encode("abc")


def test_a_tokenizer_keeps_its_model():
    for tokenizer in (LlamaTokenizer.from_ggml_file(str(stored.TARGET)), stored.load().tokenizer()):
        assert tokenizer.decode(tokenizer.encode("a b")) == "a b"


def test_closing_from_a_callback_waits_for_the_step():
    llama = stored.load(lambda tokens: (llama.close(), [1])[1])
    with pytest.raises(RuntimeError, match="closed"):
        stored.answer(llama)
    assert llama.ctx is None


def test_closing_from_another_thread_waits_for_the_step():
    llama, was_open = stored.load(stored.draft()), []
    closer = threading.Thread(target=llama.close)

    def close_meanwhile(_, logits):
        closer.start()
        closer.join(0.05)
        was_open.append(llama.ctx is not None)
        return logits

    llama.eval([1])
    llama.sample(logits_processor=[close_meanwhile])
    closer.join()
    assert was_open == [True] and llama.ctx is None


@drafts
@pytest.mark.parametrize("pooling_type", range(5))
def test_embeddings_and_generation_mix(make_draft, pooling_type):
    llama = stored.load(make_draft(), embedding=True, pooling_type=pooling_type, n_batch=16)
    llama.eval(llama.tokenize(stored.PROMPT.encode()))
    assert llama.detokenize([llama.sample(temp=0)]).decode() == stored.ANSWER[0]
    alone = llama.embed("xyz")
    assert stored.answer(llama) == stored.ANSWER
    np.testing.assert_allclose(llama.embed(["abc", "xyz"])[1], alone, atol=1e-4)


def test_a_draft_is_sized_for_one_sequence_with_embeddings():
    llama = stored.load(stored.draft(), embedding=True)
    assert llama_cpp.llama_n_seq_max(llama.ctx) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n_batch": -1}, "negative"),
        ({"pooling_type": 9, "embedding": True}, "pooling_type 9"),
        ({"type_v": 99}, "type_v 99"),
        ({"type_k": llama_cpp.GGML_TYPE_Q4_K}, "heads of 32"),
        ({"attention_type": llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL, "n_ubatch": 4}, "n_ubatch is 4"),
        ({"vocab_only": True}, "vocab_only"),
        ({"lora_path": str(stored.DRAFT)}, "LoRA"),
    ],
)
def test_bad_settings(options, error):
    with pytest.raises((ValueError, RuntimeError), match=error):
        stored.answer(stored.load(**options))


@drafts
def test_bad_inputs_leave_the_model_usable(make_draft):
    llama = stored.load(make_draft(), embedding=True, n_batch=16)
    with pytest.raises(ValueError, match="no tokens"):
        llama.embed("")
    ban = {llama.tokenize(b"b")[0]: -math.inf}
    with pytest.raises(ValueError, match="no token is left"):
        llamas.complete(llama, "x", grammar=LlamaGrammar.from_string('root ::= "ab"'), logit_bias=ban)
    assert stored.answer(llama) == stored.ANSWER


def test_a_wrong_draft_model_says_what_to_pass():
    with pytest.raises(TypeError, match=r"not a Llama: pass .*LlamaTreeDecoding\(path\)"):
        stored.load(stored.load())
    with pytest.raises(FileNotFoundError, match="no such file"):
        stored.load(LlamaDFlashDecoding("models/draft.gguff"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "CONFIG.YAML"])
def test_the_server_starts_from_a_config_that_windows_saved(name, encoding, tmp_path, monkeypatch):
    from fastapi.testclient import TestClient

    from llama_cpp.server.app import create_app

    model = {"model": str(stored.TARGET), "model_alias": "é", "n_ctx": 256, "verbose": False}
    text = json.dumps({"models": [model]}, ensure_ascii=False)
    if name.endswith("YAML"):
        text = f"models:\r\n- {json.dumps(model, ensure_ascii=False)}\r\n"
    (tmp_path / name).write_bytes(text.encode(encoding))
    monkeypatch.setenv("CONFIG_FILE", str(tmp_path / name))
    assert TestClient(create_app()).get("/v1/models").json()["data"][0]["id"] == "é"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("block_count", 0, "n_layer_all > 0"),
        ("block_count", 100000, "LLAMA_MAX_LAYERS"),
        ("nextn_predict_layers", 99, "n_layer_nextn"),
        ("expert_count", 100000, "LLAMA_MAX_EXPERTS"),
        ("expert_count", 4, "n_expert_used_max > 0"),
    ],
)
def test_an_impossible_override_fails_the_load(key, value, cause, capfd):
    with pytest.raises(ValueError, match="Failed to load model"):
        llama_cpp.Llama(str(stored.TARGET), kv_overrides={f"qwen35.{key}": value}, verbose=True)
    assert any("does not hold" in line and cause in line for line in capfd.readouterr().err.splitlines())
