"""Time a long prompt as it is read, and as it comes back from --cache-disk after a restart. Uses random weights."""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from pathlib import Path

from llama_cpp.dflash.bench import shapes
from llama_cpp.dflash.bench.server import Server, running
from llama_cpp.dflash.programs import program_path

N_REPLY = 256


def turn(label: str, server: Server, prompt: list[int]) -> None:
    request = {"prompt": prompt, "n_predict": N_REPLY, "ignore_eos": True, "temperature": 0.6, "top_k": 20}
    started = time.perf_counter()
    timings = server.post("/completion", request)["timings"]
    waited = time.perf_counter() - started - timings["predicted_ms"] / 1e3
    print(
        f"{label}: {timings['prompt_n']} tokens read, the first of the reply after {waited:.2f} s, "
        f"then {timings['predicted_per_token_ms']:.2f} ms a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, default=program_path("llama-server"))
    parser.add_argument("--shape", choices=shapes.SHAPES, default="27b")
    parser.add_argument("--models-dir", type=Path, default=Path("shape-models"))
    parser.add_argument("--prompt-tokens", type=int, default=100_000)
    args = parser.parse_args()

    target, _ = shapes.ensure_models(args.shape, args.models_dir)
    n_plain = shapes.SHAPES[args.shape].vocab - len(shapes.SPECIAL_TOKENS)
    prompt = random.Random(0).choices(range(n_plain), k=args.prompt_tokens)
    flags = ["-m", str(target), "-c", str(len(prompt) + 2 * N_REPLY), "-np", "1", "-ctk", "q4_0", "-ctv", "q4_0"]
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--cache-disk", folder]
        for label, more in {"without the disk": [], "saving": saving, "after a restart": saving}.items():
            with running(args.server, [*flags, *more]) as server:
                turn(label, server, prompt)
        print(f"{sum(path.stat().st_size for path in Path(folder).rglob('*.*')) >> 20} MiB on disk")


if __name__ == "__main__":
    main()
