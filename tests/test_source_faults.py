"""A source is advice: nothing in one fails a request, and one that does not pay costs next to nothing."""

import random
from concurrent.futures import ThreadPoolExecutor

import demo_models
import llamas
import mixtures
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf_edit import GGUFFile
from llamas import generate, long_prompt, prompt
from mixtures import MIXTURES, REPETITIVE, useless
from servers import F16_CACHE, serve

import llama_cpp
from llama_cpp.dflash import LlamaTreeDecoding
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

WITH_CACHES = ["dflash", "own head", "small hybrid", "dflash + mtp + ngram + lookup"]
DIGITS = "".join(random.Random(0).choices("0123456789", k=900))


@pytest.fixture(scope="module")
def plain():
    with serve(draft=None) as client:
        yield client


@pytest.fixture(scope="module")
def text(plain):
    return plain.http.post("/tokenize", json={"content": "\n".join(demo_models.prompts())}).json()["tokens"]


def slot_action(client, action, slot=0):
    client.http.post(f"/slots/{slot}?action={action}", json={"filename": "slot.bin"}).raise_for_status()


@pytest.mark.parametrize("name", ["dflash", "own head"])
def test_a_slot_saved_with_a_larger_window_leaves_room_for_the_others(plain, text, tmp_path, name):
    flags = ["-np", "4", "-c", "8192", "--slot-save-path", tmp_path, "--spec-tree-budget", "7"]
    with MIXTURES[name].serve(*flags) as client:
        client.complete(text[:1600], id_slot=0, n_predict=2)
        slot_action(client, "save")

    prompts = [text[start : start + 300] for start in (10, 400, 800)]
    with MIXTURES[name].serve(*flags, "--spec-draft-window", "256") as client, ThreadPoolExecutor(3) as pool:
        slot_action(client, "restore")
        answers = list(pool.map(lambda slot: client.complete(prompts[slot - 1], id_slot=slot), (1, 2, 3)))
        assert "the source" not in client.log.read_text(errors="replace")

    assert [answer["tokens"] for answer in answers] == [plain.complete(tokens)["tokens"] for tokens in prompts]
    assert all(answer["timings"]["draft_n_accepted"] > 0 for answer in answers)


@pytest.mark.parametrize("name", WITH_CACHES)
def test_a_restored_or_copied_slot_drafts_as_well_as_the_first(plain, tmp_path, name):
    with MIXTURES[name].serve("--slot-save-path", tmp_path, "--spec-tree-budget", "7") as client:
        start = client.http.post("/tokenize", json={"content": prompt(9)}).json()["tokens"]
        tokens = [*start, *client.complete(start, id_slot=0, n_predict=8)["tokens"]]
        slot_action(client, "save")
        first = client.complete(tokens, id_slot=0)
        slot_action(client, "restore", slot=1)
        answers = [client.complete(tokens, id_slot=1), *client.complete(tokens, n_cmpl=2, cache_prompt=False)]
        assert "the source" not in client.log.read_text(errors="replace")

    assert answers[0]["timings"]["prompt_n"] == 1
    for answer in answers:
        assert answer["tokens"] == first["tokens"] == plain.complete(tokens)["tokens"]
        assert answer["timings"]["draft_n_accepted"] == pytest.approx(first["timings"]["draft_n_accepted"], abs=2)


def test_a_slot_file_serves_other_sources(plain, text, tmp_path):
    flags = ["--slot-save-path", tmp_path, "--spec-tree-budget", "7", "--ctx-checkpoints", "0"]
    with MIXTURES["dflash"].serve(*flags) as client:
        client.complete(text[:100], id_slot=0, n_predict=1)
        slot_action(client, "save")

    with MIXTURES["dflash + mtp + ngram + lookup"].serve(*flags) as client:
        slot_action(client, "restore")
        answer = client.complete(text[:104], id_slot=0)
        log = client.log.read_text(errors="replace")

    assert "'mtp' starts sequence 0 afresh" in log and "'dflash' starts" not in log
    assert answer["tokens"] == plain.complete(text[:104])["tokens"]
    assert answer["timings"]["prompt_n"] == 4 and answer["timings"]["draft_n_accepted"] > 0


def guesses(llama, drafter, tokens):
    generate(llama, tokens, 160)
    return drafter.last_stats.histogram


@pytest.mark.parametrize("name", ["dflash", "own head"])
def test_a_window_rewinds_with_the_targets_checkpoint(load, text, name):
    """A chain depends on nothing that the engine has learned, so equal drafts give equal counts."""
    drafter = MIXTURES[name].drafter(0, window=128)
    llama = load(drafter, MIXTURES[name].target())
    first, decoded = guesses(llama, drafter, text[:200]), llamas.count_decoded(llama)
    assert guesses(llama, drafter, text[:200]) == first
    assert sum(decoded) <= 4

    with MIXTURES[name].serve("--spec-draft-window", "128", "--spec-tree-budget", "1", "-np", "1") as client:
        fresh, reused = (client.complete(text[:200], n_predict=160, ignore_eos=True)["timings"] for _ in range(2))
    assert reused["prompt_n"] <= 4
    assert reused["draft_rounds"] == fresh["draft_rounds"]


@pytest.mark.parametrize("ngram", ["ngram-map-k", "ngram-map-k4v,ngram-cache"])
@pytest.mark.parametrize("draft", ["attention", "hybrid"])
def test_context_shifts_and_reused_chunks(draft, ngram):
    target = llamas.random_model("llama")
    file = target if draft == "attention" else demo_models.TARGET
    flags = ["-c", "256", "-np", "1", "--context-shift", "--cache-reuse", "8", "--keep", "8"]
    start = list(range(300, 400))

    def answers(client):
        request = {"ignore_eos": True, "temperature": 0.3, "seed": 1}
        first = client.complete(start, n_predict=20, **request)
        return first, client.complete([*start[:20], *start[40:]], n_predict=400, **request)

    with serve(*flags, draft=None, target=target) as client:
        want = answers(client)
    with serve(*flags, "--spec-type", ngram, "--spec-tree-budget", "7", draft=file, target=target) as client:
        got = answers(client)
        assert "the source" not in client.log.read_text(errors="replace")

    assert got[1]["truncated"] and got[1]["timings"]["prompt_n"] < 20
    assert [answer["tokens"] for answer in got] == [answer["tokens"] for answer in want]
    assert got[1]["timings"]["draft_n"] > 6 * got[1]["timings"]["draft_rounds"]


@pytest.mark.parametrize("kind", ["dflash", "mtp", "draft"])
def test_a_draft_full_of_nans_changes_nothing(load, tmp_path, kind):
    draft = GGUFFile.load(useless(kind))
    for name in [name for name in draft.tensors if name.endswith("attn_norm.weight")]:
        draft.tensors[name] = (GGMLQuantizationType.F32, np.full_like(draft.values(name), np.nan))
    drafter = LlamaTreeDecoding(draft.save(tmp_path / "nan.gguf"), 7)
    assert generate(load(drafter), REPETITIVE, 24) == generate(load(), REPETITIVE, 24)
    assert drafter.stats.accepted > 0


@pytest.mark.parametrize("kind", ["dflash", "mtp", "eagle3", "draft", "prompt lookup"])
def test_a_useless_source_backs_off(load, kind):
    """`auto` tries sizes again whenever a busy machine moves their costs, so it has six requests to settle."""
    drafter = LlamaPromptLookupDecoding() if kind == "prompt lookup" else LlamaTreeDecoding(useless(kind), lookup=False)
    llama = load(drafter, seed=1, **llamas.SAME_BITS)

    def backs_off():
        generate(llama, prompt(), 400, temp=3.0, top_k=200, top_p=1.0, min_p=0.0)
        stats = drafter.last_stats
        print(stats)
        return stats.drafted < 0.15 * stats.rounds and stats.seconds["draft"] < 0.1 * sum(stats.seconds.values())

    assert any(backs_off() for _ in range(6))


def test_a_useless_draft_gets_no_credit_for_lookups_tokens(load):
    def share(budget):
        drafter = LlamaTreeDecoding(useless("dflash"), budget)
        llama = load(drafter, n_ctx=2048)
        grammar = llama_cpp.LlamaGrammar.from_string(f'root ::= "{DIGITS}"')
        assert llamas.complete(llama, f'a = "{DIGITS}"\nb = "', grammar=grammar, max_tokens=900) == DIGITS
        assert drafter.stats.tokens_per_round > 6
        return drafter.stats.seconds["draft"] / drafter.stats.rounds

    assert share("auto") < 0.5 * share(15)


def test_a_pause_leaves_a_draft_without_mrope_its_context(load, tmp_path):
    draft = GGUFFile.load(useless("dflash"))
    draft.keys.pop("dflash.rope.dimension_sections")
    drafter = LlamaTreeDecoding(draft.save(tmp_path / "plain-rope.gguf"), lookup=False)
    llama = load(drafter, n_ctx=2048)
    llama.eval(long_prompt(llama, 1000))
    after_prompt = len(llama._session.verifier.save())
    generate(llama, long_prompt(llama, 1000), 600, temp=1.0)

    assert drafter.stats.drafted < 300, "it has paused"
    assert len(llama._session.verifier.save()) > 1.01 * after_prompt, "it keeps the prompt, and has been probed since"


@pytest.mark.parametrize("budget", ["0", "15"])
def test_draft_rounds_counts_the_passes_with_no_draft(budget):
    with mixtures.MIXTURES["ngram"].serve("--spec-tree-budget", budget, *F16_CACHE) as client:
        timings = client.complete(REPETITIVE, n_predict=120, ignore_eos=True, temperature=0.8, seed=1)["timings"]
    assert timings["draft_n_accepted"] > 0
    # upstream's chain takes a second pass to undo a wrong guess on a hybrid
    passes = timings["predicted_n"] - 1 - timings["draft_n_accepted"]
    assert timings["draft_rounds"] == passes if budget == "15" else passes <= timings["draft_rounds"] <= 2 * passes


def test_where_trees_cannot_run_the_server_says_so_and_drafts_chains():
    mamba = llamas.random_model("mamba")
    with serve(draft=None, target=mamba) as client:
        want = client.complete(prompt(), ignore_eos=True)
    with serve(draft=mamba, target=mamba) as client:
        got = client.complete(prompt(), ignore_eos=True)
        assert client.http.get("/props").json()["speculation"]["mode"] == "chain"
        assert "architecture 'mamba'; drafting chains instead" in client.log.read_text(errors="replace")
    assert got["tokens"] == want["tokens"] and got["timings"]["draft_n_accepted"] > 0
