"""The installed llama-server on loopback, with the F32 demo target."""

import contextlib
import functools
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import demo_models
import httpx
import pytest

from llama_cpp.dflash.bench import server
from llama_cpp.dflash.programs import program_path

EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # with F32 weights too, a batch's size flips no near-ties
F16_CACHE = ["-ctk", "f16", "-ctv", "f16", "-fa", "on"]  # the defaults, for a flag after COMMON
COMMON = ["-c", "4096", "-t", "1", "-tb", "1", *EXACT]


@dataclass
class Client:
    process: server.Server
    http: httpx.Client
    log: Path

    def complete(self, prompt, **options):
        body = {"prompt": prompt, "n_predict": 32, "temperature": 0, "return_tokens": True, **options}
        response = self.http.post("/completion", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def sources(self):
        return self.http.get("/props").json()["speculation"]["sources"]

    def warnings(self):
        """All but the pin's note that the server has no API key."""
        return re.findall(r"^[\d.]+ [WE] (?!.*no API key).*", self.log.read_text(errors="replace"), re.MULTILINE)


@contextlib.contextmanager
def serve(*flags, draft=demo_models.DRAFT, target=None, defaults=False):
    """With no draft and no flag that names a source it decodes plainly. With `defaults` it gets only a thread count."""
    common = ["-t", "1"] if defaults else COMMON
    arguments = ["-m", target or demo_models.target_f32(), *(["-md", draft] if draft else []), *common, *flags]
    if not defaults and not {"-md", "--spec-type", "--spec-tree-budget", "--spec-default"} & set(arguments):
        arguments += ["--spec-type", "none"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with (
            server.running(program_path("llama-server"), [str(argument) for argument in arguments], log) as process,
            httpx.Client(base_url=process.url, timeout=300, trust_env=False) as http,
        ):
            try:
                yield Client(process, http, log)
            except httpx.TransportError as error:
                pytest.fail(f"{error}\n{log.read_text(errors='replace')[-3000:]}", pytrace=False)


@contextlib.contextmanager
def writes_may_fail():
    """In servers that start inside, a write past RLIMIT_FSIZE fails as on a full disk, and is no fatal signal."""
    with mock.patch.object(subprocess, "Popen", functools.partial(subprocess.Popen, restore_signals=False)):
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process):
    deadline = time.monotonic() + 120
    while True:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def refusal(*arguments):
    """What the server says when it will not start."""
    command = [program_path("llama-server"), *arguments, *COMMON, "--host", "127.0.0.1", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    assert result.returncode == 1, result.stderr
    return result.stdout + result.stderr


def plan(*arguments):
    """What `llama-dflash plan` prints, its warnings first."""
    command = [sys.executable, "-c", "import sys, llama_cpp.dflash.cli as cli; sys.exit(cli.main())", "plan"]
    result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    return "".join(re.findall(r"^[\d.]+ [WE] (.*\n)", result.stderr, re.MULTILINE)) + result.stdout
