"""Any earlier prompt serves a later one, from whichever slot or from memory."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import llamas
import pytest
import stored
from servers import serve

from llama_cpp.dflash import _checkpoints

MODELS = {"hybrid": lambda: stored.TARGET, "transformer": lambda: llamas.random_model("llama")}


def words(seed, n_tokens):
    return random.Random(seed).choices(range(5, 90), k=n_tokens)


def tiny(*flags, model="hybrid", **options):
    draft = stored.DRAFT if model == "hybrid" else None
    return serve("-c", 8192, *flags, **{"target": MODELS[model](), "draft": draft, **options})


def ask(client, prompt, **options):
    reply = client.complete(prompt, **{"n_predict": 8, **options})
    return reply["tokens"], reply["timings"]["prompt_n"]


def afresh(client, prompt):
    return ask(client, prompt, cache_prompt=False)[0]


def log(client):
    return client.log.read_text(errors="replace")


@pytest.mark.parametrize(
    ("model", "flags", "way"),
    [
        ("hybrid", [], "shares"),
        ("hybrid", ["-fa", "on", "-ctk", "f16", "-ctv", "f16"], "shares"),
        ("hybrid", ["-np", 3], "copies"),
        ("hybrid", ["--spec-tree-budget", 0], "copies"),
        ("transformer", [], "copies"),
    ],
    ids=["unified", "exact", "separate", "chains", "shiftable"],
)
def test_requests_that_arrive_together_read_their_common_start_once(model, flags, way):
    prompts = [words(0, 800) + words(seed, 60) for seed in (1, 2, 3)]
    with tiny(*flags, model=model) as client:
        replies = client.complete(prompts, n_predict=64)  # one request, so that they do arrive together
        assert sum(reply["timings"]["prompt_n"] for reply in replies) <= 800 + 3 * 60 + 2 * 16
        assert len(re.findall(rf"{way} \d+ tokens of slot", log(client))) == 2
        assert [reply["tokens"][:8] for reply in replies] == [afresh(client, prompt) for prompt in prompts]


def test_shared_cells_count_once():
    prompts = [words(0, 1500) + words(seed, 20) for seed in (1, 2, 3)]
    with tiny("-c", 2048) as client:
        replies = client.complete(prompts, n_predict=64, ignore_eos=True)
        assert [len(reply["tokens"]) for reply in replies] == [64] * 3


@pytest.mark.parametrize("model", MODELS)
def test_a_short_prompt_borrows_from_a_long_one_and_leaves_it_whole(model):
    start = words(0, 200)
    with tiny("-np", 1, model=model) as client:
        ask(client, start + words(1, 100))
        ask(client, long := start + words(2, 700))
        ask(client, words(3, 300))
        tokens, n_read = ask(client, short := start + words(4, 30))
        assert n_read <= 30 + 16
        assert ask(client, long + words(5, 20))[1] <= 24
        assert tokens == afresh(client, short)


def test_the_log_says_where_a_prompt_left_the_last():
    with tiny() as client:
        ask(client, "a" * 300 + "one\n" + "b" * 300)
        ask(client, "a" * 300 + "two\n" + "b" * 300)
        (line,) = re.findall("reading from token .*", log(client))
    assert line == (
        'reading from token 88: the prompt leaves the closest earlier one at 300, after "aaaaaaaa", '
        r'with "two\nbbbb" in place of "one\nbbbb"'
    )


def test_checkpoints_are_bounded_by_use_and_by_bytes():
    def counts(*flags):
        with serve("-lv", 4, "-np", 1, *flags, draft=None) as client:
            for turn in range(1, 46):
                assert ask(client, words(0, 44 * turn), n_predict=1)[1] <= 48
            return [
                (int(n), float(mib))
                for n, mib in re.findall(r"created context checkpoint (\d+) .* = ([\d.]+) MiB", log(client))
            ]

    assert 4 <= max(n for n, _ in counts()) <= 10
    assert 2 < max(n * mib for n, mib in counts("--ctx-checkpoints-max", 4)) <= 4


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_prompts_gives_the_text_of_a_fresh_read(seed, tmp_path):
    rng = random.Random(seed)
    flags = [["-np", 3], [], ["-np", 2, "-kvu", "--cache-ram", 0], ["-np", 1, "--ctx-checkpoints", 2]][seed]
    prompts = [words(seed, 300)]
    for index in range(36):
        earlier = rng.choice(prompts)
        prompts.append((earlier[: rng.randrange(len(earlier) + 200)] + words(index, rng.randrange(1, 400)))[:1500])
    with tiny(*flags, "--cache-disk", tmp_path) as client, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt: ask(client, prompt), prompts))
        assert sum(n_read for _, n_read in replies) < 0.85 * sum(map(len, prompts))
        assert [tokens for tokens, _ in replies] == [afresh(client, prompt) for prompt in prompts]


@pytest.mark.parametrize("seed", range(20))
def test_the_planner_keeps_to_its_limit_and_keeps_the_newest(seed):
    rng = random.Random(seed)
    checkpoints, held, end = _checkpoints.Checkpoints(limit := rng.randrange(1, 9)), [], 0
    for _ in range(30):
        start, end = end, end + rng.choice([5, 60, 900, 20000])
        stops = checkpoints.plan(start, end, [end - 9, *(rng.randrange(end) for _ in range(3))] if end > 50 else [])
        assert stops == sorted(set(stops)) and all(start <= at < end for at in stops)
        assert end - start < 60 or stops[-1] >= end - 9
        for at in stops:
            held = sorted(checkpoints._sifted([*held, at], limit))
            assert len(held) <= limit and held[-1] == at
        checkpoints.states = dict.fromkeys(held)
