"""Run llama.cpp's convert_hf_to_gguf.py on checkpoints whose vocabulary came from training.corpus.

That converter knows a pre-tokenizer only by a hash of published vocabularies, so it has to be told. It also needs
its own version of the `gguf` package, hence a separate process.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def convert(llama_cpp: Path, jobs: Sequence[Sequence[str | Path]]) -> None:
    """Run the converter of the source tree `llama_cpp` once for each list of arguments."""
    if not (llama_cpp / "convert_hf_to_gguf.py").is_file():
        raise FileNotFoundError(f"{llama_cpp} is not a llama.cpp source tree: it has no convert_hf_to_gguf.py")
    command = [sys.executable, "-B", __file__, str(llama_cpp), json.dumps(jobs, default=str)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"convert_hf_to_gguf.py failed:\n{result.stderr[-3000:]}")


def _forget_mtp_options(model_class: type[object]) -> None:
    """The converter keeps --mtp and --no-mtp on a model's class, where the next job would find them."""
    for subclass in model_class.__subclasses__():
        for option in {"mtp_only", "no_mtp"} & vars(subclass).keys():
            setattr(subclass, option, False)
        _forget_mtp_options(subclass)


def _convert_here(llama_cpp: Path, jobs: list[list[str]]) -> None:
    sys.path[:1] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    base = importlib.import_module("conversion.base")
    base.TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    converter = importlib.import_module("convert_hf_to_gguf")
    for arguments in jobs:
        sys.argv[1:] = arguments
        converter.main()
        _forget_mtp_options(base.TextModel)


if __name__ == "__main__":
    _convert_here(Path(sys.argv[1]), json.loads(sys.argv[2]))
