"""Corners of the `Llama` API under a draft. test_random_calls.py covers the combinations."""

import gc
import pickle
import sys
import threading
import weakref

import demo_models
import llamas
import numpy as np
import pytest
from llamas import complete, dflash, generate, long_prompt, prompt

from llama_cpp import Llama, LlamaGrammar, LlamaState, LogitsProcessorList

drafts = pytest.mark.parametrize("make_draft", [lambda: None, dflash], ids=["plain", "dflash"])


def test_a_logits_processor_sees_what_it_sees_in_plain_decoding(load):
    def record(llama):
        seen = []

        def processor(input_ids, logits):
            seen.append((input_ids.tolist(), logits.copy()))
            return logits

        generate(llama, prompt(), 24, logits_processor=LogitsProcessorList([processor]))
        return zip(*seen)

    draft = dflash()
    (ids, logits), (plain_ids, plain_logits) = record(load(draft)), record(load())
    assert ids == plain_ids and draft.stats.accepted > 0
    np.testing.assert_allclose(logits, plain_logits, atol=1e-3)


def test_a_processor_and_a_bias_both_apply(load):
    llama = load(dflash())
    (a,), (b,) = llama.tokenize(b"a"), llama.tokenize(b"b")

    def ban_a(_, logits):
        logits[a] = -np.inf
        return logits

    options = {"logit_bias": {a: 200, b: 100}, "logits_processor": LogitsProcessorList([ban_a]), "max_tokens": 3}
    assert complete(llama, prompt(), **options) == "bbb"


def test_all_logits_are_kept_only_for_a_call_that_reads_them(load):
    llama = load(dflash(), n_batch=8)
    assert complete(llama, prompt()) == complete(load(), prompt())
    assert len(llama.scores) == 8
    for echo in (False, True):
        ours, plain = (
            model.create_completion(prompt(), max_tokens=8, temperature=0, logprobs=2, echo=echo)["choices"][0]
            for model in (llama, load(logits_all=True))
        )
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(plain["logprobs"]["token_logprobs"], abs=1e-3)
    complete(llama, prompt())
    assert len(llama.scores) == 8


@drafts
@pytest.mark.parametrize("from_stock", [False, True])
def test_sample_after_load_state_uses_the_saved_logits(load, make_draft, from_stock):
    llama = load(make_draft())
    tokens = generate(llama, prompt(), 10)
    state = pickle.loads(pickle.dumps(llama.save_state()))
    if from_stock:
        del state.session
    assert generate(llama, "import", 3)[-1] != tokens[-1]
    llama.load_state(state)
    assert isinstance(state, LlamaState) and llama.sample(temp=0) == tokens[-1]


def test_a_loaded_state_drafts_as_well_as_the_original(load):
    draft = dflash(lookup=False)
    llama = load(draft)
    tokens = long_prompt(llama, 120)
    llama.eval(tokens)
    state = llama.save_state()
    expected, histogram = generate(llama, tokens, 40), draft.last_stats.histogram

    # another model, since the first one's calibration has learned from that text
    draft = dflash(lookup=False)
    llama = load(draft)
    llama.eval(tokens[::-1])
    llama.load_state(state)
    assert (generate(llama, tokens, 40), draft.last_stats.histogram) == (expected, histogram)


@drafts
@pytest.mark.parametrize(
    "call", [lambda llama: complete(llama, "x"), Llama.reset, Llama.close, lambda llama: llama.eval([1])]
)
def test_a_stream_cannot_be_resumed_after_another_call(load, make_draft, call):
    llama = load(make_draft())
    stream = llama.generate(llama.tokenize(prompt().encode()), temp=0)
    next(stream), next(stream)
    call(llama)
    with pytest.raises(RuntimeError, match="another call"):
        next(stream)


def test_a_stream_survives_calls_that_change_nothing(load):
    llama, plain, tokens = load(dflash(), seed=5), load(seed=5), []
    for token in llama.generate(llama.tokenize(prompt().encode()), temp=0.6):
        tokens.append(token)
        llama.sample(temp=2.0)
        if len(tokens) % 5 == 0:
            llama.save_state()
        if len(tokens) == 24:
            break
    assert tokens == generate(plain, prompt(), 24, temp=0.6)


def test_closing_an_old_stream_does_not_disturb_the_next(load):
    llama = load(dflash())
    old = llama.generate([1, 2, 3])
    next(old), next(old)
    new = llama.generate(llama.tokenize(prompt().encode()), temp=0)
    tokens = [next(new) for _ in range(4)]
    old.close()
    assert tokens + [next(new) for _ in range(8)] == generate(load(), prompt(), 12)


@drafts
def test_sent_tokens_follow_the_one_just_yielded(load, make_draft):
    llama = load(make_draft())
    start, sent = llama.tokenize(prompt().encode()), llama.tokenize(b"\n        return self.")
    stream = llama.generate(start, temp=0)
    before = [next(stream) for _ in range(5)]
    after = [stream.send(sent), *(next(stream) for _ in range(7))]
    assert after == generate(load(), start + before + sent, 8)


def test_a_completion_fills_the_context_to_its_end(load):
    llama, plain = load(dflash(23), n_ctx=256), load(n_ctx=256)
    start = long_prompt(llama, 230)
    assert generate(llama, start, 27) == generate(plain, start, 27)
    for model in (llama, plain):
        with pytest.raises(RuntimeError, match="llama_decode returned 1"):
            generate(model, start, 28)


def test_chat_template_kwargs_reach_the_template(load):
    llama = load(dflash(), llamas.qwen_chat_target())
    for kwargs, end in [(None, b"<think>\n"), ({"enable_thinking": False}, b"</think>\n\n")]:
        llama.create_chat_completion([{"role": "user", "content": "Hi"}], max_tokens=1, chat_template_kwargs=kwargs)
        assert llama.detokenize(llama.eval_tokens, special=True).endswith(end)


def test_embedding_between_completions(load):
    llama, plain = load(dflash(), embedding=True, n_batch=8), load(embedding=True, n_batch=8)
    text = complete(llama, prompt())
    np.testing.assert_allclose(llama.embed("return self"), plain.embed("return self"), atol=1e-4)
    assert complete(llama, prompt()) == text == complete(plain, prompt())


def test_bad_arguments_are_errors_and_not_crashes(load):
    llama = load(dflash())
    with pytest.raises(ValueError, match="prompt is empty"):
        next(llama.generate([]))
    with pytest.raises(ValueError, match="grammar"):
        complete(llama, "x", grammar=LlamaGrammar.from_string("root ::= ("))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        llama.detokenize([10**6])
    llama.eval([1, 2, 3])
    with pytest.raises(ValueError, match="logits_all"):
        llama.sample(idx=0)
    with pytest.raises(ValueError, match="n_checkpoints"):
        load(n_checkpoints=-1)
    llama.close()
    with pytest.raises(RuntimeError, match="closed"):
        llama.eval([1])


def test_long_pieces_are_detokenized_whole(load):
    llama = load(model=llamas.WORK / "llama.cpp/models/ggml-vocab-qwen35.gguf", vocab_only=True)
    text = b"#" + b"-" * 80 + b"\n" + b" " * 64 + b"x"
    assert llama.detokenize(llama.tokenize(text)) == text


def test_del_frees_the_model_at_once():
    llama = llamas.load(dflash())
    complete(llama, prompt())
    context, reference = llama._ctx, weakref.ref(llama)
    gc.disable()
    try:
        del llama
        assert reference() is None and context.ctx is None
    finally:
        gc.enable()


def test_a_model_in_a_reference_cycle_is_collected_with_its_open_stream():
    llama = llamas.load(dflash())
    llama.stream = llama.generate([1, 2, 3])
    next(llama.stream), next(llama.stream)
    reference = weakref.ref(llama)
    del llama
    gc.collect()
    assert reference() is None


def test_from_pretrained_takes_a_draft(load, monkeypatch):
    target = demo_models.target_f32()
    monkeypatch.setattr("huggingface_hub.HfFileSystem.ls", lambda *_, **__: [f"some/model/{target.name}"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda **_: str(target))
    draft = dflash()
    llama = Llama.from_pretrained("some/model", "*f32.gguf", draft_model=draft, n_threads_batch=1, verbose=False)
    assert complete(llama, prompt()) == complete(load(), prompt())
    assert draft.stats.accepted > 0


def test_other_threads_run_during_a_round(load, monkeypatch):
    """With a switch interval of a minute, only a call that releases the GIL lets the second thread in."""
    llama = load(dflash(63))
    verifier, go, ran, during = llama._session.verifier, threading.Event(), threading.Event(), []
    verify = verifier.verify

    def watched(*arguments):
        go.set()
        verify(*arguments)
        during.append(ran.is_set())

    monkeypatch.setattr(verifier, "verify", watched)
    thread = threading.Thread(target=lambda: (go.wait(60), ran.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        thread.start()
        generate(llama, prompt(), 2)
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert during == [True]
