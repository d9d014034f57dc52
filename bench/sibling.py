"""Time a published model with a small sibling as its draft, and with lookup alone, on code edits and on fresh prose.

All set-ups stay loaded and take each prompt in turn, so that a drifting machine slows them alike.
"""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from llama_cpp import Llama
from llama_cpp.dflash import LlamaTreeDecoding
from llama_cpp.dflash.bench.server import Server, running
from llama_cpp.dflash.programs import program_path

CONTEXT = 2048
WARM_UP = "Write a Python function that counts the words in a file, then explain it."
PROMPTS = {
    "code edit": [
        """Rename `items` to `entries` in this code, and give the whole code again.

def summarise(items, limit=10):
    totals = {}
    for item in items:
        if item.amount is None or item.amount < 0:
            continue
        totals[item.category] = totals.get(item.category, 0) + item.amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    lines = [f"{name}: {amount:.2f}" for name, amount in ranked[:limit]]
    lines.append(f"{len(items)} rows in {len(totals)} categories")
    return "\\n".join(lines)""",
        """Add type hints to this class, and give the whole class again.

class RateLimiter:
    def __init__(self, capacity, refill_per_second):
        self.capacity = capacity
        self.refill_per_second = refill_per_second
        self.tokens = capacity
        self.updated = time.monotonic()

    def allow(self, cost):
        now = time.monotonic()
        self.tokens = min(self.capacity, self.tokens + (now - self.updated) * self.refill_per_second)
        self.updated = now
        if self.tokens < cost:
            return False
        self.tokens -= cost
        return True""",
    ],
    "fresh prose": [
        "Write a story about a lighthouse keeper who finds a locked box on the beach.",
        "Explain to a curious child, in a few paragraphs, why the seasons change.",
    ],
}


@dataclass
class Run:
    """Of the tokens after the first."""

    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0

    def add(self, other: Run) -> None:
        self.tokens += other.tokens
        self.passes += other.passes
        self.seconds += other.seconds


Complete = Callable[[str, int], Run]


def through_server(server: Server) -> Complete:
    def complete(prompt: str, n_predict: int) -> Run:
        request = {"prompt": prompt, "n_predict": n_predict, "temperature": 0, "cache_prompt": False}
        timings = server.post("/completion", request)["timings"]
        tokens = timings["predicted_n"] - 1
        return Run(tokens, tokens - timings.get("draft_n_accepted", 0), timings["predicted_ms"] / 1e3)

    return complete


def through_python(llama: Llama) -> Complete:
    def complete(prompt: str, n_predict: int) -> Run:
        llama.reset()
        times = []
        with closing(llama.generate(llama.tokenize(prompt.encode(), special=True), temp=0.0)) as stream:
            for token in stream:
                times.append(time.perf_counter())
                if len(times) == n_predict or token == llama.token_eos():
                    break
        tokens = len(times) - 1
        return Run(tokens, llama.draft_model.last_stats.rounds if llama.draft_model else tokens, times[-1] - times[0])

    return complete


def setups(args: argparse.Namespace, stack: ExitStack) -> Iterator[tuple[str, Complete]]:
    ours, draft = program_path("llama-server"), ["-md", args.draft]
    simple = [*draft, "--spec-type", "draft-simple"]
    servers: list[tuple[str, Path, Sequence[object]]] = [
        ("unpatched, plain", args.baseline, []),
        ("unpatched, draft-simple", args.baseline, simple),
        ("the same, up to 8 above 0.6", args.baseline, [*simple, "--spec-draft-n-max", 8, "--spec-draft-p-min", 0.6]),
        ("unpatched, ngram-simple", args.baseline, ["--spec-type", "ngram-simple"]),
        ("llama-server, draft and lookup", ours, draft),
        ("llama-server, lookup alone", ours, ["--spec-tree-budget", "auto"]),
    ]
    common = ["-m", args.target, "-c", CONTEXT, "-np", 1, "-t", args.threads, "--cache-ram", 0]
    for name, program, flags in servers:
        if args.draft or "-md" not in flags:
            yield name, through_server(stack.enter_context(running(program, [*map(str, [*common, *flags])])))

    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    for file in [args.draft, None] if args.draft else [None]:
        name = "Python, draft and lookup" if file else "Python, lookup alone"
        drafter = LlamaTreeDecoding(file)
        llama = Llama(args.target, draft_model=drafter, n_ctx=CONTEXT, n_gpu_layers=-1, verbose=False, **threads)
        yield name, through_python(stack.enter_context(closing(llama)))


def chat(text: str) -> str:
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="the GGUF of a ChatML model")
    parser.add_argument("draft", nargs="?", help="that of its small sibling, if there is one")
    parser.add_argument("--baseline", type=Path, required=True, help="the unpatched llama-server")
    parser.add_argument("-n", "--n-predict", type=int, default=128)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    totals: dict[tuple[str, str], Run] = defaultdict(Run)
    with ExitStack() as stack:
        loaded = dict(setups(args, stack))
        for complete in loaded.values():
            complete(chat(WARM_UP), 48)
        for kind, prompts in [*PROMPTS.items()] * args.repeats:
            for prompt in prompts:
                for name, complete in loaded.items():
                    totals[name, kind].add(complete(chat(prompt), args.n_predict))

    print(" | ".join(["| set-up", *(f"{kind}: tokens a round | tok/s" for kind in PROMPTS)]), "|")
    for name in loaded:
        runs = [totals[name, kind] for kind in PROMPTS]
        print(
            " | ".join([f"| {name}", *(f"{r.tokens / r.passes:.2f} | {r.tokens / r.seconds:.1f}" for r in runs)]), "|"
        )


if __name__ == "__main__":
    main()
