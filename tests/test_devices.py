"""The demo pair spread over two RPC servers on loopback, and over those and the CPU."""

import itertools
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import demo_models
import pytest
from llamas import generate
from mixtures import MIXTURES
from rpc import rpc_server, without_tree_ops
from servers import EXACT, serve

from llama_cpp import llama_state_seq_get_size
from llama_cpp.dflash import LlamaTreeDecoding
from llama_cpp.dflash.programs import program_path

REQUESTS = [{"n_predict": 48}, {"n_predict": 48, "temperature": 0.6, "seed": 3}]
TREES = ["--spec-tree-budget", "23", "--no-spec-tree-lookup", "-np", "1"]


@pytest.fixture
def remotes():
    with rpc_server() as first, rpc_server() as second:
        yield [first[0], second[0]], ["--rpc", f"{first[1]},{second[1]}", "-fit", "off"]


def answers(*flags, draft):
    """The tokens, the rounds and the accepted nodes of each request, and the server's log."""
    with serve(*flags, draft=draft) as client:
        replies = [client.complete(demo_models.prompts()[22], cache_prompt=False, **request) for request in REQUESTS]
        counts = [(reply["timings"].get("draft_rounds"), reply["timings"].get("draft_n_accepted")) for reply in replies]
        return [reply["tokens"] for reply in replies], counts, client.log.read_text(errors="replace")


@pytest.fixture(scope="module")
def on_one_device():
    return answers(draft=None)[0], answers(*TREES, draft=demo_models.draft_f32())[1]


@pytest.mark.parametrize(
    ("flags", "holders"),
    [
        (["-ngl", "99", "-ts", "1,1"], {"RPC0", "RPC1"}),
        (["-ngl", "99", "-ts", "1,1", "-devd", "none"], {"RPC0", "RPC1"}),
        (["-ngl", "99", "-dev", "RPC0", "-devd", "RPC1"], {"RPC0"}),
        (["-ngl", "6", "-ts", "1,1"], {"CPU", "RPC0", "RPC1"}),
    ],
    ids=["both split", "draft on the CPU", "draft on its own server", "first layers on the CPU"],
)
def test_a_split_changes_neither_text_nor_acceptance(on_one_device, remotes, flags, holders):
    tokens, counts, log = answers(*TREES, *remotes[1], *flags, "-lv", "4", draft=demo_models.draft_f32())

    assert (tokens, counts) == on_one_device
    assert all(accepted > rounds for rounds, accepted in counts)
    assert len(set(re.findall(r"(\S+) tree record size", log))) == len(holders)


def test_a_lost_server_ends_the_run(remotes, monkeypatch):
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")  # a debugger would write it into the text
    processes, rpc = remotes
    prompt = demo_models.prompts()[22]
    command = [program_path("llama-speculative-dflash"), "-m", demo_models.target_f32(), "-md", demo_models.DRAFT]
    command += [*rpc, "-ngl", "99", "-ts", "1,1", "-t", "1", *EXACT, "--spec-tree-budget", "7", "--temp", "0"]
    command += ["-p", prompt, "--no-escape", "--no-display-prompt", "-n", "1500", "--ignore-eos"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as run:
        watchdog = threading.Timer(120, run.kill)
        watchdog.start()
        start = run.stdout.read(1)
        processes[1].kill()
        rest, errors = run.communicate()
        watchdog.cancel()

    assert start and run.returncode not in (0, -9)
    assert b"RPC server crashed" in errors
    with serve(draft=None) as plain:
        assert plain.complete(prompt, n_predict=200, ignore_eos=True)["content"].encode().startswith(start + rest)


def test_a_stock_server_gets_composed_ops(on_one_device, remotes):
    first, second = remotes[1][1].split(",")
    with without_tree_ops(first) as stock:
        flags = [
            "--rpc",
            f"{stock},{second}",
            "-fit",
            "off",
            "-ngl",
            "99",
            "-ts",
            "1,1",
            "-lv",
            "4",
        ]
        tokens, counts, log = answers(*TREES, *flags, draft=demo_models.draft_f32())
    assert (tokens, counts) == on_one_device
    assert "composed ops)" in log and "fused ops)" in log


@pytest.mark.parametrize("name", ["own head", "small hybrid + mtp"])
def test_padded_levels_on_a_device_guess_as_the_cpus_do(remotes, name):
    """Off the CPU, each level of a stepwise draft is a padded tree."""

    def answer(*flags):
        with MIXTURES[name].serve("--spec-tree-budget", "7", "--spec-draft-n-max", "4", "-np", "1", *flags) as client:
            return client.complete(demo_models.prompts()[22], n_predict=48)

    here, there = answer(), answer(*remotes[1], "-ngl", "99", "-ts", "1,1")
    assert there["tokens"] == here["tokens"]
    assert there["timings"]["draft_n_accepted"] == pytest.approx(here["timings"]["draft_n_accepted"], abs=1)


def test_a_context_that_does_not_fit_gets_advice(remotes):
    rpc = remotes[1][:2]
    listing = subprocess.run([program_path("llama-server"), *rpc, "--list-devices"], capture_output=True, check=True)
    free_mib = int(re.search(rb"RPC0.* (\d+) MiB free", listing.stdout)[1])

    # 512 MiB of F16 cache, and a margin that leaves less
    flags = ["-dev", "RPC0", "-fitt", free_mib - 480, "-c", 262144, "-np", 1, "-ub", 32, "-fa", "on"]
    with serve(*rpc, *flags, "-ctk", "f16", "-ctv", "f16") as client:
        advice = re.search(r".*see -c, -ctk and -ctv.*", client.log.read_text(errors="replace"))[0]
    print(advice)
    assert "q8_0" in advice


def test_the_server_listens_on_loopback_by_default():
    usage = subprocess.run([program_path("ggml-rpc-server"), "--help"], capture_output=True, text=True, check=False)
    assert re.search(r"--host.*default: 127\.0\.0\.1", usage.stdout + usage.stderr)


@pytest.mark.parametrize("slots", [["-np", "1"], ["-np", "3"], ["-np", "3", "-kvu"]], ids=" ".join)
def test_without_our_ops_auto_mixes_chains_and_trees(slots):
    prompts = demo_models.prompts()[20:23]

    def replies(client):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda text: client.complete(text, n_predict=48), prompts))

    target = demo_models.target_with_mtp_f32()
    with serve(draft=None, target=target) as client:
        want = [reply["tokens"] for reply in replies(client)]
    with rpc_server() as (_, endpoint), without_tree_ops(endpoint) as stock:
        flags = ["--rpc", stock, "-fit", "off", "-ngl", "99", *slots, "--spec-type", "draft-mtp", "-lv", "4"]
        with serve(*flags, draft=None, target=target) as client:
            got, log = replies(client), client.log.read_text(errors="replace")
    assert [reply["tokens"] for reply in got] == want
    assert re.search(r"n_rs_seq += 3", log) and "a device lacks the ops for trees" in log
    assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in got)


def test_python_without_our_ops_goes_back_into_a_round(load):
    plain = generate(load(), demo_models.prompts()[22], 40)
    with rpc_server() as (_, endpoint), without_tree_ops(endpoint) as stock:
        drafter = LlamaTreeDecoding(budget=0)
        llama = load(drafter, demo_models.target_with_mtp_f32(), rpc_servers=stock, n_gpu_layers=-1)
        text = llama.tokenize(demo_models.prompts()[22].encode())
        for _ in itertools.islice(llama.generate(text, temp=0.0), 8):
            assert llama_state_seq_get_size(llama.ctx, 0) > 0, "no tree is pending: the batch was an ordinary one"
        for n_kept in range(8, 14):
            assert generate(llama, text, 14) == plain[:14]
            llama.n_tokens = len(text) + n_kept  # back to the open round's root, or further
            assert generate(llama, text + plain[: n_kept + 1], 6) == plain[n_kept + 1 : n_kept + 7]
        assert drafter.stats.accepted > 0
        llama.close()
