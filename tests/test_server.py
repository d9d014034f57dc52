"""llama-server with trees: each feature means what it means without a draft."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import demo_models
import openai
import pytest
import tunes
from mixtures import useless
from odd_drafts import DEFECTS, with_defect
from servers import refusal, serve


@pytest.fixture(scope="module")
def plain():
    with serve(draft=None) as client:
        yield client


@pytest.fixture(scope="module")
def slot_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def trees(slot_folder):
    with serve("--spec-tree-budget", "23", "--metrics", "--slot-save-path", slot_folder) as client:
        yield client


@pytest.fixture(scope="module")
def prompts():
    return demo_models.prompts()


SAMPLED = {"temperature": 0.8, "seed": 5}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"]}
REQUESTS = {
    "greedy": {},
    "default samplers": SAMPLED,
    "penalties": {**SAMPLED, "top_k": 20, "repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    "no top-k": {**SAMPLED, "top_k": 0, "min_p": 0.02},
    "dry": {**SAMPLED, "dry_multiplier": 0.8},
    "xtc": {**SAMPLED, "xtc_probability": 0.5},
    "typical": {**SAMPLED, "typical_p": 0.8},
    "top-n-sigma": {**SAMPLED, "top_n_sigma": 1.5},
    "mirostat": {**SAMPLED, "mirostat": 2},
    "bias": {"logit_bias": [[" self", 4.0], ["\n", -3.0]]},
    "grammar": {**SAMPLED, "grammar": 'root ::= [a-z_ ]{20,40} [0-9]+ "."'},
    "schema": {"json_schema": SCHEMA},
    "stop": {"stop": ["(", "self"]},
    "one token": {"n_predict": 1},
    "two tokens": {"n_predict": 2},
    "auto": {"speculative.tree_budget": "auto"},
    "small budget": {"speculative.tree_budget": 1},
    "backend sampling": {"backend_sampling": True},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_request_equals_plain(plain, trees, prompts, name):
    for prompt in prompts[:2]:
        want, got = (client.complete(prompt, **REQUESTS[name]) for client in (plain, trees))
        for key in ("tokens", "content", "stop_type", "stopping_word", "tokens_cached"):
            assert got[key] == want[key]


@pytest.mark.parametrize("post_sampling", [False, True])
def test_probabilities_equal_plain(plain, trees, prompts, post_sampling):
    options = {**SAMPLED, "n_probs": 5, "post_sampling_probs": post_sampling}
    want, got = (client.complete(prompts[2], **options) for client in (plain, trees))
    assert got["timings"]["draft_n_accepted"] > 0

    top, value = ("top_probs", "prob") if post_sampling else ("top_logprobs", "logprob")
    for a, b in zip(got["completion_probabilities"], want["completion_probabilities"], strict=True):
        assert [entry["id"] for entry in a[top]] == [entry["id"] for entry in b[top]]
        assert [entry[value] for entry in (a, *a[top])] == pytest.approx([e[value] for e in (b, *b[top])], abs=2e-3)


def test_stream_equals_plain(plain, trees, prompts):
    def pieces(client):
        body = {"prompt": prompts[3], "n_predict": 40, "stream": True, "stop": ["return x"], **SAMPLED}
        lines = client.http.post("/completion", json=body).text.splitlines()
        return [json.loads(line[6:])["content"] for line in lines if line.startswith("data: ")]

    assert pieces(trees) == pieces(plain)


def test_turn_after_a_stop_string_reads_what_plain_reads(plain, trees, prompts):
    for prompt in prompts[4:9]:
        counts = []
        for client in (plain, trees):
            start = client.http.post("/tokenize", json={"content": prompt}).json()["tokens"]
            first = client.complete(start, stop=["e"], id_slot=0, cache_prompt=False)
            second = client.complete([*start, *first["tokens"], 40, 41], id_slot=0, n_predict=8)
            counts.append((second["timings"]["prompt_n"], second["tokens"]))
        assert counts[0] == counts[1]
        assert counts[1][0] <= 3


def test_restored_slot_goes_on_as_the_saved_one(plain, trees, prompts):
    start = trees.http.post("/tokenize", json={"content": prompts[9]}).json()["tokens"]
    text = [*start, *trees.complete(start, id_slot=1, cache_prompt=False)["tokens"]]
    trees.http.post("/slots/1?action=save", json={"filename": "one.bin"}).raise_for_status()
    fixed = {"id_slot": 1, "temperature": 0.7, "seed": 1, "repeat_penalty": 1.5}
    before = trees.complete(text, **fixed)

    trees.http.post("/slots/1?action=erase").raise_for_status()
    trees.http.post("/slots/1?action=restore", json={"filename": "one.bin"}).raise_for_status()
    after = trees.complete(text, **fixed)

    assert after["tokens"] == before["tokens"] == plain.complete(text, **fixed)["tokens"]
    assert after["timings"]["prompt_n"] == 1
    assert after["timings"]["draft_n_accepted"] == pytest.approx(before["timings"]["draft_n_accepted"], abs=1)


def test_several_completions_of_one_prompt(plain, trees, prompts):
    want, got = (client.complete(prompts[10], n_cmpl=3, **SAMPLED) for client in (plain, trees))
    assert [answer["tokens"] for answer in got] == [answer["tokens"] for answer in want]


def test_generation_runs_to_the_end_of_the_context(prompts):
    answers = []
    for draft in (None, demo_models.DRAFT):
        with serve("-c", "256", "-np", "1", *(["--spec-tree-budget", "63"] if draft else []), draft=draft) as client:
            answers.append(client.complete(prompts[0][-200:], n_predict=-1, ignore_eos=True))
    assert answers[1]["truncated"]
    assert answers[1]["tokens"] == answers[0]["tokens"]


def test_reports_tell_the_truth(trees, prompts):
    def metric(name):
        return float(re.search(rf"^llamacpp:{name} (\S+)", trees.http.get("/metrics").text, re.MULTILINE)[1])

    names = {"draft_rounds": "drafts", "draft_n": "draft_tokens", "draft_n_accepted": "accepted_tokens"}
    before = {key: metric(f"spec_decode_num_{name}_total") for key, name in names.items()}
    timings = trees.complete(prompts[0], n_predict=64, ignore_eos=True)["timings"]

    assert timings["predicted_n"] == 1 + timings["draft_rounds"] + timings["draft_n_accepted"]
    assert timings["draft_n_accepted"] < timings["draft_n"] <= 23 * timings["draft_rounds"]
    for key, name in names.items():
        assert metric(f"spec_decode_num_{name}_total") - before[key] == timings[key]

    speculation = trees.http.get("/props").json()["speculation"]
    assert (speculation["mode"], speculation["budget"]) == ("tree", 23)
    assert speculation["memory_bytes"] > demo_models.DRAFT.stat().st_size / 2

    log = trees.log.read_text(errors="replace")
    assert "speculation: trees, budget 23" in log
    assert not re.search(r" E |failed", log.split("listening")[0])


def test_reported_memory_is_what_the_draft_adds(prompts):
    def under_load(*flags, **options):
        with serve("-np", "4", *flags, **options) as client, ThreadPoolExecutor(6) as clients:
            list(clients.map(lambda i: client.complete(f"# {i}\n{prompts[i % len(prompts)]}"), range(60)))
            return client.process.host_mib(), client.http.get("/props").json()["speculation"]["memory_bytes"] / 2**20

    without, nothing = under_load(draft=None)
    resident, reported = under_load("--spec-tree-budget", "23")
    assert nothing == 0
    assert reported == pytest.approx(resident - without, rel=0.25)


def test_request_turns_drafting_off_or_is_refused(trees, prompts):
    assert trees.complete(prompts[0], **{"speculative.tree_budget": 0})["timings"]["draft_n"] == 0
    assert trees.complete(prompts[0], speculative={"tree_budget": 0})["timings"]["draft_n"] == 0
    for value in (-1, 256, 1.5, "many", [3]):
        response = trees.http.post("/completion", json={"prompt": "x", "speculative.tree_budget": value})
        assert response.status_code == 400
        assert "'auto' or 0 to 255" in response.text


def test_openai_client_with_tools_streaming_and_a_reasoning_budget():
    import llamas

    parameters = {"type": "object", "properties": {"n": {"type": "boolean"}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "count", "parameters": parameters}}]

    def answers(client):
        api = openai.OpenAI(base_url=client.process.url + "/v1", api_key="none", http_client=client.http)
        request = {"model": "demo", "messages": [{"role": "user", "content": "count"}], "max_tokens": 96, "seed": 4}
        request["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
        # a model this small calls a tool only if nothing else is worth saying
        opener = client.http.post("/tokenize", json={"content": "<tool_call>"}).json()["tokens"]
        forced = {"tools": tools, "tool_choice": "required", "logit_bias": {str(token): 30 for token in opener}}

        text = api.chat.completions.create(**request).choices[0].message
        chunks = api.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert streamed == text.content

        call = api.chat.completions.create(**request, **forced).choices[0].message
        chunks = api.chat.completions.create(**request, **forced, stream=True)
        deltas = [part for chunk in chunks if chunk.choices for part in chunk.choices[0].delta.tool_calls or []]
        assert call.tool_calls[0].function.name == deltas[0].function.name == "count"
        return text.content, text.reasoning_content, call.tool_calls[0].function.arguments

    results = []
    for draft in (None, demo_models.DRAFT):
        flags = ["--reasoning-budget", "6", *(["--spec-tree-budget", "7"] if draft else [])]
        with serve(*flags, draft=draft, target=llamas.qwen_chat_target()) as client:
            results.append(answers(client))
    assert results[0] == results[1]


def test_lora_per_request(prompts):
    texts = []
    for draft in (None, demo_models.DRAFT):
        with serve("--lora", tunes.lora(demo_models.target_f32()), draft=draft) as client:
            texts.append([client.complete(prompts[0], lora=[{"id": 0, "scale": s}])["tokens"] for s in (1, 0, 1)])
    assert texts[0] == texts[1]
    assert texts[1][0] != texts[1][1]


@pytest.mark.parametrize(("flags", "fast"), [([], True), (["--no-spec-tree-lookup"], False)])
def test_lookup_copies_a_passage(flags, fast):
    """A grammar scripts the target. Each digit is a token, so the copy has the passage's own tokens."""
    passage = "".join(random.Random(0).choices("0123456789", k=500))
    with serve("--spec-tree-budget", "31" if fast else "3", *flags) as client:
        answer = client.complete(f'a = "{passage}"\nb = "', grammar=f'root ::= "{passage}"', n_predict=500)
    per_round = answer["timings"]["predicted_n"] / answer["timings"]["draft_rounds"]

    print(f"{per_round:.1f} tokens a round")
    assert answer["content"] == passage
    assert per_round > 16 if fast else per_round < 2


def test_useless_draft_is_stopped(plain, prompts):
    options = {"n_predict": 300, "ignore_eos": True, "temperature": 1.0, "seed": 1}
    with serve("--no-spec-tree-lookup", draft=useless("dflash")) as client:
        answer = client.complete(prompts[0], **options)
    assert answer["tokens"] == plain.complete(prompts[0], **options)["tokens"]
    assert answer["timings"]["draft_n"] < 150


def test_draft_window_bounds_the_drafts_memory(plain, prompts, tmp_path):
    """Ten windows of text. A slot file holds the draft's cache, so its size beyond plain's shows that cache."""
    options = {"ignore_eos": True, "id_slot": 0, **SAMPLED}

    def saved_bytes(client):
        return client.http.post("/slots/0?action=save", json={"filename": "s.bin"}).json()["n_written"]

    sizes, texts = [], []
    for draft in (None, demo_models.DRAFT):
        flags = ["--spec-draft-window", "48", "--spec-tree-budget", "3"] if draft else []
        with serve("--slot-save-path", tmp_path, "--ctx-checkpoints", "0", *flags, draft=draft) as client:
            for n_predict in (100, 480):
                answer = client.complete(prompts[0], n_predict=n_predict, **options)
                sizes.append(saved_bytes(client))
                texts.append(answer["tokens"])
    assert texts[:2] == texts[2:]
    assert answer["timings"]["draft_n_accepted"] > 100
    assert 0 < sizes[2] - sizes[0] == sizes[3] - sizes[1]


@pytest.mark.parametrize(
    "flags",
    [
        ["-ub", "8"],
        ["-b", "16", "-ub", "16"],
        ["-ub", "32", "-np", "4", "--spec-tree-budget", "255"],
        ["--spec-draft-n-max", "1000"],
        ["--spec-tree-budget", "0", "--spec-draft-n-max", "1000"],
        ["--spec-tree-budget", "0", "--spec-draft-n-max", "15", "-ub", "16"],
    ],
    ids=" ".join,
)
def test_awkward_sizes_shrink_the_draft(plain, prompts, flags):
    batch = [prompt[-120:] for prompt in prompts[:5]]
    with serve(*flags) as client:
        answers = client.complete(batch, n_predict=12)
    assert [answer["tokens"] for answer in answers] == [plain.complete(p, n_predict=12)["tokens"] for p in batch]


@pytest.mark.parametrize("defect", DEFECTS)
def test_unfit_draft_is_refused_by_name(defect, tmp_path):
    draft = with_defect(demo_models.DRAFT, defect, tmp_path / "odd draft.gguf")
    message = refusal("-m", demo_models.TARGET, "-md", draft)
    assert str(draft) in message
    assert "ASSERT" not in message
    expected = {"wide": "has width", "layer-past-end": "layer 99", "no-mask": "mask token", "block-0": "block size 0"}
    assert expected.get(defect, "draft") in message


def test_wrong_files_get_advice(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")
    assert "llama-dflash convert" in refusal("-m", demo_models.TARGET, "-md", tmp_path / "model.safetensors")
    assert "swap -m and -md" in refusal("-m", demo_models.DRAFT, "-md", demo_models.TARGET)
    with serve("--spec-type", "draft-dflash", draft=None) as client:
        assert "-md DRAFT.gguf" in client.log.read_text(errors="replace")
