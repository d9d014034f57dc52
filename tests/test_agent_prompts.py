"""An agent's prompts are read once, and a long one leaves the other streams running."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llamas
import pytest
from servers import F16_CACHE, serve

from bench import rereading
from llama_cpp import LlamaRAMCache
from llama_cpp.dflash import _checkpoints

INTERVAL = 1024
LONG = ["--override-kv", "qwen35.context_length=int:8192", *F16_CACHE]


# the turns that may read more than is new, and by how much: the first to leave a text where no checkpoint is
FIRST_PARTINGS = {"agent": {8: INTERVAL}, "questions": {1: 516}, "folders": {1: INTERVAL}}
scripts = pytest.mark.parametrize("script", rereading.SCRIPTS)


def assert_read_once(ask, script):
    turns = rereading.count(ask, script())
    print(turns)
    assert len(turns) >= 4
    for index, turn in enumerate(turns):
        assert turn.n_read <= turn.n_new + 64 + FIRST_PARTINGS[script.__name__].get(index, 0), (index, turn)


@scripts
@pytest.mark.parametrize(
    "flags", [["-np", 1, "-ub", 2048], ["-b", 128, "--ctx-checkpoints", 8]], ids=["large", "small"]
)
def test_the_server_reads_only_what_is_new(flags, script):
    common = ["-c", 8192, "--checkpoint-min-step", INTERVAL, *LONG]
    with serve(*common, *flags, target=llamas.qwen_chat_target()) as client:
        assert_read_once(partial(rereading.ask_server, client.process), script)


@scripts
def test_python_reads_only_what_is_new(load, monkeypatch, script):
    monkeypatch.setattr(_checkpoints, "INTERVAL", INTERVAL)
    llama = load(llamas.dflash(), llamas.qwen_chat_target(), n_ctx=8192, **llamas.SAME_BITS)
    llama.set_cache(LlamaRAMCache())
    sizes = llamas.count_decoded(llama)

    def ask(messages):
        sizes.clear()
        reply = llama.create_chat_completion(messages, max_tokens=8, temperature=0)
        return llama.input_ids[: reply["usage"]["prompt_tokens"]].tolist(), sum(sizes)

    assert_read_once(ask, script)


def test_a_stream_goes_on_while_a_long_prompt_is_read():
    with serve(*LONG, "-c", 16384, "-np", 2, "-b", 4096, "-ub", 256) as client, ThreadPoolExecutor(1) as pool:
        body = {"prompt": "def f(x):", "n_predict": 6000, "ignore_eos": True, "stream": True}
        with client.http.stream("POST", "/completion", json={**body, "temperature": 0}) as stream:
            events = (line for line in stream.iter_lines() if line.startswith("data: "))
            next(events)
            reading = pool.submit(client.complete, [7] * 4000, n_predict=1)
            arrivals = [time.monotonic() for _ in itertools.takewhile(lambda _: not reading.done(), events)]
    longest_wait = max(later - earlier for earlier, later in zip(arrivals, arrivals[1:]))
    assert longest_wait < reading.result()["timings"]["prompt_ms"] / 1e3 / 4
