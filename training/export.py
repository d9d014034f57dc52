"""Write the trained models as GGUF files, with the held-out prompts beside them."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from training.mtp import WEIGHTS_FILE, add_to_checkpoint
from training.upstream_converter import convert


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder that training.corpus wrote")
    parser.add_argument("checkpoints", type=Path, help="the folder that training.train wrote")
    parser.add_argument("output", type=Path, help="folder to write")
    parser.add_argument("--llama-cpp", type=Path, default=Path("work/llama.cpp"), help="llama.cpp's source tree")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    target, draft = args.checkpoints / "target", args.checkpoints / "draft"

    def output(name: str) -> list[str | Path]:
        return ["--outtype", "q8_0", "--model-name", name, "--outfile", args.output / f"{name}.gguf"]

    with tempfile.TemporaryDirectory() as scratch:
        with_head = shutil.copytree(target, Path(scratch, "demo"))
        add_to_checkpoint(with_head, load_file(args.checkpoints / "mtp" / WEIGHTS_FILE))
        convert(
            args.llama_cpp,
            [
                [target, "--no-mtp", *output("demo-target")],
                [draft, "--target-model-dir", target, *output("demo-draft")],
                [with_head, "--mtp", *output("demo-mtp")],
            ],
        )
    shutil.copyfile(args.corpus / "prompts.jsonl", args.output / "demo-prompts.jsonl")


if __name__ == "__main__":
    main()
