"""Time `auto` beside fixed budgets, with the MTP head of a shape, where each guess is right with one chance.

Each budget gets the same seeds, and so about the same luck. Also gives the server's own estimate of its gain,
beside the ratio to a request that drafts nothing.
"""

from __future__ import annotations

import argparse
import random
import shlex
import statistics
from pathlib import Path
from typing import Any

from llama_cpp.dflash.arguments import comma_list, positive_int
from llama_cpp.dflash.bench import shapes
from llama_cpp.dflash.bench.measure import SAMPLER
from llama_cpp.dflash.bench.server import Server, running
from llama_cpp.dflash.programs import program_path

DEPTH = 15


def timings(server: Server, budget: int | str, n_predict: int, seed: int) -> Any:
    prompt = random.Random(seed).choices(range(1000), k=32)
    request = {"prompt": prompt, "n_predict": n_predict, "ignore_eos": True, "seed": seed, **SAMPLER}
    return server.post("/completion", {**request, "speculative.tree_budget": budget})["timings"]


def measure(server: Server, args: argparse.Namespace) -> None:
    speeds: dict[int | str, float] = {}
    budgets: list[int | str] = ["auto", 0, *args.budgets]  # `auto` comes first, and learns from no other
    for budget in budgets:
        # Graphs are built on first use, and `auto` uses many.
        first = timings(server, budget, args.n_predict if budget == "auto" else 48, 0)
        replies = [timings(server, budget, args.n_predict if budget else 48, 1 + i) for i in range(args.repeats)]
        speeds[budget] = 1 / statistics.fmean(reply["predicted_per_token_ms"] for reply in replies)
        estimate = statistics.fmean(reply.get("speedup", 1.0) for reply in replies)
        print(f"  budget {budget}: {1e3 * speeds[budget]:.1f} tok/s, estimated at {estimate:.2f} times plain's")
        if budget == "auto":
            print(f"    the server's first reply, which is not counted: {first['predicted_per_second']:.1f} tok/s")
    best = max(args.budgets, key=speeds.__getitem__)
    of_plain, of_best = speeds["auto"] / speeds[0], speeds["auto"] / speeds[best]
    print(f"  auto makes {of_plain:.2f} times plain's speed, and {of_best:.2f} of budget {best}'s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, default=program_path("llama-server"))
    parser.add_argument("--shape", choices=shapes.SHAPES, default="27b")
    parser.add_argument("--models-dir", type=Path, default=Path("shape-models"))
    parser.add_argument("--chances", type=comma_list(float), default="0.35,0.75,0.92")
    parser.add_argument("--budgets", type=comma_list(positive_int), default="1,3,7,15")
    parser.add_argument("-n", "--n-predict", type=positive_int, default=512)
    parser.add_argument("--repeats", type=positive_int, default=3)
    parser.add_argument("--flags", default="", help="for every server")
    args = parser.parse_args()

    target, _ = shapes.ensure_models(args.shape, args.models_dir)
    for chance in args.chances:
        rates = ",".join(f"{chance**depth:.6g}" for depth in range(1, DEPTH + 1))
        flags = ["-m", str(target), "-c", "4096", "-np", "1", "--spec-synth-rates", rates, *shlex.split(args.flags)]
        print(f"a chance of {chance}")
        with running(args.server, flags) as server:
            measure(server, args)


if __name__ == "__main__":
    main()
