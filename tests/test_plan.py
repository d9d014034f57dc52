"""The plan, as a table of cards, files and flags. The files are hollow, and a GeForce stands in for the card."""

import re
from dataclasses import dataclass
from functools import cache

import pytest
import servers
from gguf import GGMLQuantizationType
from rpc import rpc_server, without_tree_ops
from scratch import models_folder

from llama_cpp.dflash.bench import shapes

# what a desktop and the CUDA runtime leave of 24, 16 and 12 GB
GB24, GB16, GB12 = 23000, 14900, 11000
PLAIN = ("--spec-type", "none")


@dataclass(frozen=True)
class Plan:
    context: int
    host_mib: int
    slots: int
    ubatch: int
    nodes: int
    sources: str
    text: str


@cache
def hollow(shape):
    shapes.write_hollow(shape, path := models_folder() / f"hollow-{shape}.gguf")
    return path


@cache
def plan(free_mib, shape, *flags, device=("-dev", "none")):
    text = servers.plan("-m", hollow(shape), "--free-mib", free_mib, *device, *flags)

    def find(pattern, otherwise=None):
        return found[1] if (found := re.search(pattern, text)) else otherwise

    numbers = find(r"plan: context (\d+)"), find(r"(\d+) MiB of weights on the CPU", 0), find(r"(\d+) slot")
    numbers += find(r"ubatch (\d+)"), find(r"at most (\d+)", 0)
    return Plan(*map(int, numbers), find(r"from ([\w +]+),", ""), text)


@pytest.mark.parametrize(
    ("free_mib", "shape", "flags", "slots", "nodes", "share"),
    [
        (80000, "27b", (), 4, 127, 1.0),
        (GB24, "27b", (), 4, 31, 0.9),
        (GB16, "27b-q3_k_m", (), 2, 15, 0.9),
        (GB16, "27b-q3_k_m", ("-np", "1"), 1, 15, 0.7),
        (GB16, "27b-q3_k_m", ("-ctk", "q4_0", "-ctv", "q4_0"), 2, 15, 0.9),
    ],
)
def test_speculation_shrinks_before_the_context_does(free_mib, shape, flags, slots, nodes, share):
    ours = plan(free_mib, shape, *flags)
    assert (ours.slots, ours.nodes, ours.host_mib, ours.sources) == (slots, nodes, 0, "mtp + lookup"), ours.text
    assert ours.context >= share * plan(free_mib, shape, *flags, *PLAIN).context
    assert "; exact" in ours.text


def test_spare_memory_goes_to_the_ubatch():
    assert (plan(80000, "27b").ubatch, plan(GB24, "27b").ubatch) == (2048, 512)


@pytest.mark.parametrize(("free_mib", "shape"), [(GB16, "27b"), (GB12, "35b-a3b")])
def test_the_head_stays_with_a_part_on_the_cpu(free_mib, shape):
    ours, plain = plan(free_mib, shape), plan(free_mib, shape, *PLAIN)
    assert (ours.sources, ours.slots, ours.ubatch) == ("mtp + lookup", 1, 512), ours.text
    assert 0 < ours.host_mib <= 1.05 * plain.host_mib


@pytest.mark.parametrize(("free_mib", "sources"), [(GB16, "lookup"), (GB12, "mtp + lookup")])
def test_without_the_tree_ops_the_head_stays_only_if_it_adds_little_to_the_cpus_part(free_mib, sources):
    with rpc_server() as (_, address), without_tree_ops(address) as stock:
        device = ("--rpc", stock, "-dev", "RPC0")
        ours, plain = plan(free_mib, "27b", device=device), plan(free_mib, "27b", *PLAIN, "-np", "1", device=device)
    assert ours.sources == sources and "lacks the ops" in ours.text, ours.text
    assert 0 < ours.host_mib <= 1.25 * plain.host_mib
    assert ("draft window" in ours.text) == ("mtp" in sources)


def test_lookup_sends_no_further_layer_to_the_cpu_unless_the_margin_is_named():
    def host_mib(*flags):
        return plan(GB16 + 50, "27b", *flags, device=("--rpc", stock, "-dev", "RPC0")).host_mib  # a layer just fits

    with rpc_server() as (_, address), without_tree_ops(address) as stock:
        assert host_mib() == host_mib(*PLAIN, "-np", "1") < host_mib("--fit-target", "1024")


def test_no_layer_leaves_the_gpu_for_a_guess_unless_it_is_named():
    tight = (GB16, "27b-q3_k_m", "-np", "1", "-c", "25600")
    assert plan(*tight, *PLAIN).host_mib == 0
    default, named = plan(*tight), plan(*tight, "--spec-type", "draft-mtp")
    assert (default.host_mib, default.sources) == (0, "lookup")
    assert "the MTP head does not fit" in default.text and "--spec-type draft-mtp insists" in default.text
    assert named.host_mib > 0 and named.sources == "mtp + lookup"


def test_the_ubatch_goes_before_a_layer_does():
    tight = (GB16, "27b-q3_k_m", "-np", "1", "-c", "22528")
    ours, fixed = plan(*tight), plan(*tight, "-ub", "512")
    assert (ours.ubatch, ours.host_mib, ours.sources) == (256, 0, "mtp + lookup"), ours.text
    assert (fixed.ubatch, fixed.host_mib, fixed.sources) == (512, 0, "lookup"), fixed.text


def test_what_the_user_names_stays():
    ours = plan(GB16, "27b-q3_k_m", "-np", "4", "-kvu", "--spec-type", "draft-mtp", "--spec-tree-budget", "23")
    assert (ours.slots, ours.nodes) == (4, 23)


def test_the_advice_holds():
    flags, promised = re.search(r"for more: (.*) would give a context of about (\d+)", plan(GB24, "27b").text).groups()
    assert flags == "-ctk q8_0 -ctv q8_0"
    assert plan(GB24, "27b", *flags.split()).context == pytest.approx(int(promised), rel=0.03)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(("-fa", "off"), "flash attention is off"), (("-ctk", "q5_1", "-ctv", "q5_1"), "no tree attention")],
)
def test_it_says_why_the_text_may_differ(flags, reason):
    assert reason in re.search(r"not exact to the bit: .*", plan(GB24, "27b", *flags).text)[0]


def test_a_draft_is_counted(tmp_path):
    _, draft = shapes.ensure_models("tiny", tmp_path, GGMLQuantizationType.BF16)
    with_draft, without = plan(1400, "tiny", "-md", draft, "-np", "1"), plan(1400, "tiny", "-np", "1", *PLAIN)
    assert with_draft.sources == "dflash + lookup"
    assert 0.8 * without.context < with_draft.context < without.context
