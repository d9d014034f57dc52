"""Project rounds and prompts for GeForce cards, kernel by kernel, from a trace on any NVIDIA GPU. Uses random weights.

    project.py trace FOLDER --baseline UNPATCHED    on the GPU, with ncu and the GeForce build
    project.py show FOLDER [--kernels]              anywhere

A kernel takes the longest of three times: its bytes at the card's bandwidth, its MMAs at the card's rate, and all its
instructions at the rate at which the traced SMs issued them. Each launch adds a gap. The host's time is left out.
Tracing is slow, so the model has 12 layers, and two thirds of them stand for the rest.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
import os
import random
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from llama_cpp.dflash.arguments import comma_list
from llama_cpp.dflash.bench import shapes
from llama_cpp.dflash.bench.server import environment, running
from llama_cpp.dflash.programs import program_path


@dataclass(frozen=True)
class Card:
    n_sms: int
    ghz: float
    gb_per_s: float
    gap_us: float  # between two kernels of a graph; dependent launches hide most of it


CARDS = {
    "3090": Card(82, 1.7, 936, 2.0),
    "4090": Card(128, 2.5, 1008, 1.5),
    "5090": Card(170, 2.4, 1792, 0.7),
    "5060 Ti": Card(36, 2.6, 448, 0.7),
}
BANDWIDTH_REACHED = 0.9
# An SM's clocks for one MMA. Those with F16 sums, and int8 over 16 values, take half of this.
INT_MMA_CLOCKS, FLOAT_MMA_CLOCKS = 4, 8

METRICS = {
    "ns": "gpu__time_duration.sum",
    "read": "dram__bytes_read.sum",
    "written": "dram__bytes_write.sum",
    "int_mmas": "sm__inst_executed_pipe_tensor_op_imma.sum",
    "float_mmas": "sm__inst_executed_pipe_tensor_op_hmma.sum",
    "clocks": "sm__cycles_active.sum",
    "clocks_longest": "sm__cycles_active.max",
}


@dataclass(frozen=True)
class Work:
    is_unpatched: bool
    flags: str  # DRAFT stands for the draft's file
    n_launches: int  # a little more than it takes
    n_prompt: int = 0  # of a prompt; 0 for a round


_MTP = "--spec-type draft-mtp --spec-draft-n-max"
WORK = {
    "unpatched-token": Work(True, "-bs", 460),
    "unpatched-mtp": Work(True, f"{_MTP} 3 -bs", 950),
    "unpatched-prompt": Work(True, "", 800, 512),
    "token": Work(False, "--spec-type none", 280),
    "mtp-15": Work(False, f"{_MTP} 4 --spec-tree-budget 15 --spec-synth-len 1.01", 560),
    "dflash-23": Work(False, "-md DRAFT --spec-tree-budget 23 --spec-synth-len 1.01", 560),
    "dflash-63": Work(False, "-md DRAFT --spec-tree-budget 63 --spec-synth-len 1.01", 560),
    "prompt": Work(False, "--spec-type none", 380, 512),
}
N_LAYERS, N_DELTA_LAYERS = 12, 9
N_SKIPPED = 6000  # launches, while a reply gets going


@dataclass(frozen=True)
class Kernel:
    name: str
    n_blocks: int
    counts: dict[str, float]

    def microseconds(self, card: Card) -> float:
        count = self.counts
        mmas = INT_MMA_CLOCKS * count["int_mmas"] + FLOAT_MMA_CLOCKS * count["float_mmas"]
        clocks = max(count["clocks"], mmas) / card.n_sms
        if self.n_blocks < min(card.n_sms for card in CARDS.values()) or count["clocks_longest"] < 1e4:
            clocks = max(clocks, count["clocks_longest"])  # bound by latency
        moving = (count["read"] + count["written"]) / (1e3 * BANDWIDTH_REACHED * card.gb_per_s)
        return max(moving, clocks / (1e3 * card.ghz)) + card.gap_us


def trace(args: argparse.Namespace) -> None:
    ncu = shutil.which("ncu")
    if not ncu:
        raise SystemExit("this needs ncu, of NVIDIA's Nsight Compute")
    thin = replace(shapes.SHAPES[args.shape], model="27b-traced", layers=N_LAYERS, taps=(2, 4, 6, 8, 10))
    shapes.SHAPES[thin.model] = thin
    target, draft = shapes.ensure_models(thin.model, args.models_dir)
    args.folder.mkdir(parents=True, exist_ok=True)
    os.environ["GGML_CUDA_DISABLE_GRAPHS"] = "1"
    for name in args.work:
        work = WORK[name]
        program = args.baseline if work.is_unpatched else args.server
        command = ["--csv", "--page", "raw", "--print-units", "base", "--log-file", args.folder / f"{name}.csv"]
        command += ["--clock-control", "none", "--cache-control", "none", "--metrics", ",".join(METRICS.values())]
        command += ["--launch-skip", N_SKIPPED, "--launch-count", work.n_launches, "--kill", "yes"]
        command += ["env", f"LD_LIBRARY_PATH={environment(program)['LD_LIBRARY_PATH']}", program.resolve()]
        command += ["-m", target, "-c", 4096, "-ub", 512, "-np", 1, "-ngl", 999, "--cache-ram", 0, "--no-warmup"]
        command += ["--ctx-checkpoints", 0]
        command += [draft if flag == "DRAFT" else flag for flag in work.flags.split()]
        prompt = random.choices(range(1000), k=work.n_prompt or 128)
        request = {
            "prompt": prompt,
            "n_predict": 1 if work.n_prompt else 512,
            "ignore_eos": True,
            "cache_prompt": False,
        }
        with running(Path(ncu), [*map(str, command)]) as server:
            with contextlib.suppress(RuntimeError):  # ncu ends the server
                while True:
                    server.post("/completion", request | {"top_k": 20})
            server.process.wait()


def read(path: Path) -> list[Kernel]:
    rows = csv.DictReader(line for line in path.read_text("utf-8").splitlines() if line.startswith('"'))
    return [
        Kernel(
            re.sub(r"^void |<unnamed>::|\(.*", "", row["Kernel Name"]),
            int(np.prod([int(n) for n in re.findall(r"\d+", row["Grid Size"])])),
            {name: float(row[metric].replace(",", "")) for name, metric in METRICS.items()},
        )
        for row in rows
        if row["ID"]
    ]


def whole_pass(kernels: Sequence[Kernel]) -> list[Kernel]:
    """One round or batch of the 27B. Each DeltaNet layer has one kernel of a convolution."""
    marks = [i for i, kernel in enumerate(kernels) if re.search("ssm_conv|gdn_tree_prologue", kernel.name)]
    if len(marks) <= N_DELTA_LAYERS:
        raise ValueError("the trace is too short: ncu was stopped, or its work needs more n_launches")
    once = list(kernels[marks[0] : marks[N_DELTA_LAYERS]])
    marks = [mark - marks[0] + turn * len(once) for turn in (0, 1) for mark in marks[:N_DELTA_LAYERS]]
    begin, end = min(zip(marks, marks[6:]), key=lambda span: span[1] - span[0])  # which leaves out the head
    n_more = shapes.SHAPES["27b"].layers - N_LAYERS
    more = (2 * once)[begin:end] * n_more
    commits = [kernel for kernel in once if "commit" in kernel.name] * round(n_more / N_LAYERS)
    return once + more[: len(more) // 8] + commits


def show(args: argparse.Namespace) -> None:
    def line(label: str, kernels: Sequence[Kernel], n_prompt: int = 0) -> str:
        times = [sum(kernel.counts["ns"] for kernel in kernels) / 1e3]
        times += [sum(kernel.microseconds(card) for kernel in kernels) for card in CARDS.values()]
        figures = (f"{1e6 * n_prompt / time:9.0f}" if n_prompt else f"{time / 1e3:9.2f}" for time in times)
        n_read = sum(kernel.counts["read"] for kernel in kernels)
        return f"{label[:44]:44}{len(kernels):9}{n_read / 1e9:9.2f}{''.join(figures)}"

    print(f"{'ms, or for a prompt tok/s':44}", *(f"{x:>9}" for x in ("kernels", "GB read", "traced", *CARDS)), sep="")
    for name, work in WORK.items():
        if (path := args.folder / f"{name}.csv").exists():
            try:
                kernels = whole_pass(read(path))
            except ValueError as error:
                raise SystemExit(f"{path}: {error}") from None
            print(line(name, kernels, work.n_prompt))
            by_name = collections.defaultdict(list)
            for kernel in kernels if args.kernels else ():
                by_name[kernel.name].append(kernel)
            for label, own in sorted(by_name.items(), key=lambda item: -sum(k.counts["ns"] for k in item[1])):
                print(line(f"  {label}", own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    tracing, showing = commands.add_parser("trace"), commands.add_parser("show")
    for command, run in ((tracing, trace), (showing, show)):
        command.add_argument("folder", type=Path)
        command.set_defaults(run=run, work=[])
    tracing.add_argument("--baseline", type=Path, required=True, help="the unpatched llama-server")
    tracing.add_argument("--server", type=Path, default=program_path("llama-server"))
    tracing.add_argument("--shape", choices=[n for n in shapes.SHAPES if n.startswith("27b")], default="27b")
    tracing.add_argument("--models-dir", type=Path, default=Path("shape-models"))
    tracing.add_argument("--work", type=comma_list(str), default=list(WORK), help=f"of {', '.join(WORK)}")
    showing.add_argument("--kernels", action="store_true", help="also each kernel's part")
    args = parser.parse_args()
    if unknown := set(args.work) - set(WORK):
        parser.error(f"there is no work {unknown.pop()}")
    args.run(args)


if __name__ == "__main__":
    main()
