"""Speculation changes the number of target passes, and nothing else."""

from contextlib import closing
from functools import cache

import demo_models
import llamas
import pytest
from llamas import dflash, generate, prompt

from llama_cpp import Llama, llama_cpp
from llama_cpp.dflash import LlamaTreeDecoding

SAMPLING = {
    "greedy": {},
    "sampled": {
        "temp": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "repeat_penalty": 1.1,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.2,
    },
}


def texts(llama, sampling):
    results = []
    for index in (0, 9, 18):
        llama.set_seed(100 + index)
        results.append(generate(llama, prompt(index), 48, **SAMPLING[sampling]))
    return results


@cache
def plain_texts(sampling):
    return texts(llamas.load(), sampling)


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize("budget", [0, 1, 7, 22, 63, "auto"])
def test_the_text_is_plain_decodings(load, budget, sampling):
    draft = dflash(budget)
    assert texts(load(draft), sampling) == plain_texts(sampling)
    assert draft.stats.accepted > 0
    assert draft.stats.rounds + draft.stats.accepted == 3 * 47


def test_sampling_is_really_on():
    assert plain_texts("sampled") != plain_texts("greedy")


def loops(tokens, span=32):
    runs = [tuple(tokens[start : start + span]) for start in range(len(tokens) - span + 1)]
    return len(set(runs)) < len(runs)


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_the_tree_commits_more_than_the_chain(load, temperature):
    """On the held-out prompts. A loop is easy to draft, so looping outputs do not count; `pytest -s` shows both."""
    means = {}
    for name, budget in {"chain": 0, "tree": 23}.items():
        draft = dflash(budget, lookup=False)
        llama = load(draft, demo_models.TARGET)
        runs = {False: [], True: []}
        for seed, text in enumerate(demo_models.prompts()):
            llama.set_seed(seed)
            tokens = generate(llama, text, 64, temp=temperature, top_k=20, top_p=0.95, min_p=0.0)
            runs[loops(tokens)].append(draft.last_stats)
        for looping, stats in runs.items():
            if stats:
                means[name, looping] = 1 + sum(s.accepted for s in stats) / sum(s.rounds for s in stats)
                kind = "looping" if looping else "other"
                print(f"temperature {temperature}, {name}, {len(stats)} {kind} outputs: {means[name, looping]:.2f}")
    assert means["chain", False] >= 2
    assert means["tree", False] >= 1.15 * means["chain", False]


def test_no_argument_but_the_draft_gives_plains_text():
    def replies(drafter):
        options = {"n_ctx": 768, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
        with closing(Llama(str(demo_models.target_with_mtp()), draft_model=drafter, **options)) as llama:
            return [
                llama(prompt(index), max_tokens=48, temperature=temperature)["choices"][0]["text"]
                for index in range(20)
                for temperature in (0.0, 0.8)
            ]

    drafter = LlamaTreeDecoding()
    assert replies(drafter) == replies(None)
    assert drafter.inexact is None and drafter.sources == ("mtp", "lookup") and drafter.stats.accepted > 0


def test_flash_attention_off_warns_once(load):
    with pytest.warns(UserWarning, match="flash_attn=False") as caught:
        llama = load(drafter := dflash(), flash_attn=False)
        generate(llama, prompt(), 8)
        generate(llama, prompt(1), 8)
    assert len(caught) == 1 and drafter.inexact == "flash attention is off"


@pytest.mark.parametrize(("seed", "repeats"), [(None, False), (5, True)])
def test_where_the_bits_can_differ_only_a_seed_stops_the_measuring(load, seed, repeats):
    llama = load(dflash("auto"), flash_attn=False)
    calls, verifier = [], llama._session.verifier
    begin, verifier.begin = verifier.begin, lambda *arguments: (calls.append(arguments[0]), begin(*arguments))
    llama(prompt(), max_tokens=4, seed=seed)
    llama(prompt(), max_tokens=4)
    assert calls == [repeats, False]


def test_a_random_seed_samples_with_noise_that_the_tree_knows(load):
    llama = load(dflash())
    names = []
    for seed in (-1, 3):
        llama.set_seed(seed)
        generate(llama, prompt(), 1, temp=0.8, stopping_criteria=lambda *_: names.append(last_sampler(llama)))
    assert names[0] != names[1] == b"dist"


def last_sampler(llama):
    chain = llama._sampler.sampler
    return llama_cpp.llama_sampler_name(
        llama_cpp.llama_sampler_chain_get(chain, llama_cpp.llama_sampler_chain_n(chain) - 1)
    )
