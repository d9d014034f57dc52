#!/usr/bin/env python3
"""Time a round driven from Python beside the same round in llama-speculative-dflash, with acceptance set.

Runs on the installed package, or on a checkout with PYTHONPATH=work/llama-cpp-python and LLAMA_CPP_LIB_PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import statistics
import subprocess
import time
from typing import Any

from llama_cpp import Llama
from llama_cpp.dflash import LlamaDFlashDecoding
from llama_cpp.dflash.programs import program_path

PROMPT = "def add(x, y): return x + y; " * 4
N_CTX = 8192
# The second is what `python -m llama_cpp.server` uses unless a request says otherwise.
SAMPLERS: dict[str, dict[str, Any]] = {
    "temperature 0": {"temperature": 0.0},
    "server defaults": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.1},
}


def program_ms(args: argparse.Namespace, sampler: dict[str, Any]) -> float:
    flags = {"-m": args.target, "-md": args.draft, "-p": PROMPT, "-n": args.n_predict, "-c": N_CTX, "-ngl": 999}
    flags |= {"-fa": "on", "-t": args.threads, "--spec-tree-budget": args.budget, "--spec-synth-len": args.synth_len}
    flags |= {"--" + name.replace("temperature", "temp").replace("_", "-"): value for name, value in sampler.items()}
    command = [str(program_path("llama-speculative-dflash")), *(str(part) for flag in flags.items() for part in flag)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    line = re.search(r"^ *round +([\d.]+)$", done.stderr, re.MULTILINE)
    if done.returncode != 0 or line is None:
        raise SystemExit(f"llama-speculative-dflash failed:\n{done.stderr[-2000:]}")
    return float(line[1])


def python_ms(llama: Llama, draft: LlamaDFlashDecoding, n_predict: int, sampler: dict[str, Any]) -> float:
    """The wall time of a streamed completion from its first chunk on, so with all of the bindings' own work."""
    arrivals = [time.perf_counter() for _ in llama(PROMPT, max_tokens=n_predict, stream=True, **sampler)]
    return 1e3 * (arrivals[-1] - arrivals[0]) / draft.last_stats.rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--budget", type=int, default=23)
    parser.add_argument("--synth-len", type=float, default=7.67)
    parser.add_argument("-n", "--n-predict", type=int, default=1024, help="long, as neither side is warmed up")
    parser.add_argument("-t", "--threads", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=2, help="completions from Python, with the model loaded once")
    args = parser.parse_args()

    program = {name: program_ms(args, sampler) for name, sampler in SAMPLERS.items()}
    draft = LlamaDFlashDecoding(args.draft, args.budget, synth_len=args.synth_len)
    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    llama = Llama(args.target, draft_model=draft, n_ctx=N_CTX, n_gpu_layers=-1, verbose=False, **threads)
    with contextlib.closing(llama):
        for name, sampler in SAMPLERS.items():
            runs = [python_ms(llama, draft, args.n_predict, sampler) for _ in range(args.repeats)]
            mean = statistics.fmean(runs)
            print(f"{name}: program {program[name]:.2f}, Python {mean:.2f} ms a round: {mean / program[name]:.3f}x")
            print(f"  Python's runs: {', '.join(f'{run:.2f}' for run in runs)}; the last: {draft.last_stats}")


if __name__ == "__main__":
    main()
