"""`llama-dflash plan`: what llama-server would choose. The server itself answers, so the two cannot differ."""

from __future__ import annotations

import argparse
import subprocess

from .arguments import positive_int
from .programs import environment, program_path

PASSES_ON = True  # flags that it does not know are the server's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m FILE [--free-mib N] [llama-server's flags]"
    parser.add_argument(
        "--free-mib",
        type=positive_int,
        metavar="N",
        help="the GPU's free memory, as `llama-server --list-devices` shows it; a machine without a GPU assumes a "
        "GeForce (default: what is free here and now)",
    )


def run(args: argparse.Namespace) -> int:
    command = [str(program_path("llama-server")), "--print-plan", str(args.free_mib or "auto")]
    return subprocess.call([*command, "--log-verbosity", "2", *args.passed_on], env=environment())
