"""bench/project.py, on a made-up trace whose answer is known."""

import collections
import csv

import pytest

from bench import project

CARD = project.Card(n_sms=100, ghz=2.0, gb_per_s=1000, gap_us=1.0)


def kernel(name="k", n_blocks=1000, **counts):
    return project.Kernel(name, n_blocks, dict.fromkeys(project.METRICS, 0.0) | counts)


def a_round():
    layers = [["gdn_tree_prologue", "ffn"]] * 3 + [["attention", "ffn"]]
    return ["draft"] * 20 + [name for layer in layers * (project.N_LAYERS // 4) for name in layer] + ["head", "commit"]


@pytest.mark.parametrize("start", range(0, len(a_round()), 5))
def test_a_trace_that_starts_anywhere_stands_for_64_layers(start):
    counts = collections.Counter(k.name for k in project.whole_pass([kernel(name) for name in (a_round() * 3)[start:]]))
    assert counts == {"draft": 20, "gdn_tree_prologue": 48, "attention": 16, "ffn": 64, "head": 1, "commit": 5}


def test_a_short_trace_is_refused():
    with pytest.raises(ValueError, match="too short"):
        project.whole_pass([kernel(name) for name in a_round()])


@pytest.mark.parametrize(
    ("traced", "microseconds"),
    [
        (kernel(read=8e6, written=1e6, clocks=1e6), 10),
        (kernel(read=1e6, int_mmas=1e6, float_mmas=5e5, clocks=1e6), 40),
        (kernel(read=1e6, int_mmas=1e5, clocks=4e6), 20),
        (kernel(n_blocks=2, clocks=2e5, clocks_longest=1e5), 50),
    ],
    ids=["bytes", "MMAs", "instructions", "few blocks"],
)
def test_a_kernel_takes_its_longest_time_and_a_gap(traced, microseconds):
    assert traced.microseconds(CARD) == pytest.approx(microseconds + CARD.gap_us)


def test_ncus_table_is_read(tmp_path):
    with (tmp_path / "trace.csv").open("w") as file:
        file.write("==PROF== Connected to process 1\n")
        table = csv.writer(file, quoting=csv.QUOTE_ALL)
        table.writerow(["ID", "Kernel Name", "Grid Size", *project.METRICS.values()])
        table.writerow(["", "", "", *["unit"] * len(project.METRICS)])
        table.writerow(["0", "void <unnamed>::mul<4>(args)", "(3, 5, 1)", *["1,200"] * len(project.METRICS)])
    assert project.read(tmp_path / "trace.csv") == [kernel("mul<4>", 15, **dict.fromkeys(project.METRICS, 1200))]
