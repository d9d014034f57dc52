"""Start the native programs, which lie beside their libraries inside the package."""

from __future__ import annotations

import os
import signal
import ssl
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from . import _windows


def program_path(name: str) -> Path:
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(__file__).parent.parent / "lib")
    return folder / (name + (".exe" if sys.platform == "win32" else ""))


def environment() -> dict[str, str]:
    """For the programs."""
    import certifi  # the benchmark imports this module from a bare checkout

    env = dict(os.environ)
    # A wheel's own OpenSSL would look for certificates where the machine that built it keeps them.
    if not {"SSL_CERT_FILE", "SSL_CERT_DIR"} & env.keys():
        env["SSL_CERT_FILE"] = ssl.get_default_verify_paths().cafile or certifi.where()
    # -md runs llama-dflash, also where this environment is not active.
    scripts = os.path.dirname(os.path.realpath(sys.argv[0]))
    env["PATH"] = _windows.search_path() + os.pathsep + scripts
    return env


def run_in_front(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns the program's status. Ctrl-C reaches it from the terminal, and is for it to handle."""
    with subprocess.Popen(command, env=env) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _become(name: str) -> NoReturn:
    command = [str(program_path(name)), *sys.argv[1:]]
    try:
        if sys.platform == "win32":  # there, exec returns to the shell while the program still runs
            _windows.end_children_with_us()
            sys.exit(run_in_front(command, environment()))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
        os.execve(command[0], command, environment())
    except OSError as error:
        sys.exit(f"{name}: cannot start {command[0]}: {error.strerror}")


def server() -> NoReturn:
    _become("llama-server")


def speculative_dflash() -> NoReturn:
    _become("llama-speculative-dflash")


def quantize() -> NoReturn:
    _become("llama-quantize")


def rpc_server() -> NoReturn:
    _become("ggml-rpc-server")
