"""A model with recurrent state reads only what has changed in its prompt."""

import llamas
import pytest
from llamas import complete, count_decoded, dflash, generate, long_prompt

from llama_cpp import LlamaRAMCache

drafts = pytest.mark.parametrize("make_draft", [lambda: None, dflash], ids=["plain", "dflash"])


def tokens_read(llama, call):
    sizes = count_decoded(llama)
    call()
    return sum(sizes)


@drafts
@pytest.mark.parametrize(("n_edited", "most_read"), [(0, 4), (3, 4), (20, 32)])
def test_a_repeat_or_an_edited_end(load, make_draft, n_edited, most_read):
    llama = load(make_draft())
    first = long_prompt(llama, 400)
    second = first[: 400 - n_edited] + first[:n_edited]
    generate(llama, first, 12)
    assert tokens_read(llama, lambda: generate(llama, second, 1)) <= most_read
    assert generate(llama, second, 12) == generate(load(n_checkpoints=0), second, 12)


@drafts
@pytest.mark.parametrize("thinking", [True, False])
def test_a_chats_second_turn(load, make_draft, thinking):
    def chat(llama, max_tokens):
        options = {"temperature": 0, "max_tokens": max_tokens, "chat_template_kwargs": {"enable_thinking": thinking}}
        return llama.create_chat_completion(messages, **options)

    llama = load(make_draft(), llamas.qwen_chat_target())
    messages = [{"role": "user", "content": llama.detokenize(long_prompt(llama, 400)).decode()}]
    first = chat(llama, 8)
    assert first["usage"]["prompt_tokens"] >= 400
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    n_read = tokens_read(llama, lambda: chat(llama, 1))
    print(f"turn 2 read {n_read} tokens")
    assert n_read < 40
    assert chat(llama, 8)["choices"] == chat(load(model=llamas.qwen_chat_target(), n_checkpoints=0), 8)["choices"]


@drafts
def test_a_cached_state_brings_its_checkpoint(load, make_draft):
    llama = load(make_draft())
    llama.set_cache(LlamaRAMCache())
    first = long_prompt(llama, 100)
    text = complete(llama, first)
    complete(llama, first[::-1])
    assert tokens_read(llama, lambda: complete(llama, first, max_tokens=1)) <= 4
    assert complete(llama, first) == text
    assert llama.cache.cache_size > sum(state.llama_state_size for state in llama.cache.cache_state.values())


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_checkpoints_are_bounded(load, limit):
    llama = load(n_checkpoints=limit)
    tokens = long_prompt(llama, 300)
    for end in range(50, 301, 50):
        generate(llama, tokens[:end], 2)
    assert min(limit, 2) <= len(llama._session._checkpoints.states) <= limit
    assert tokens_read(llama, lambda: generate(llama, tokens, 1)) == (4 if limit else 300)


def test_a_purely_recurrent_model(load):
    llama, fresh = (load(model=llamas.random_model("mamba")) for _ in range(2))
    tokens = long_prompt(llama, 100)
    generate(llama, tokens, 8)
    assert tokens_read(llama, lambda: generate(llama, tokens[:98], 1)) == 2
    assert generate(llama, tokens[:98], 8) == generate(fresh, tokens[:98], 8)


@drafts
def test_lowering_n_tokens_rewinds(load, make_draft):
    llama = load(make_draft())
    tokens = long_prompt(llama, 100)
    generate(llama, tokens, 8)
    llama.n_tokens = 80
    assert tokens_read(llama, lambda: llama.eval(tokens[:5])) == 80 - (100 - 32) + 5
    assert [llama.sample(temp=0)] == generate(load(), tokens[:80] + tokens[:5], 1)
