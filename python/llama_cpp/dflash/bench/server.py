"""Run one llama-server on this machine for the length of a measurement."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._windows import search_path

START_SECONDS = 900
REQUEST_SECONDS = 3600

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback, whatever proxy is configured


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path, gpu_mib_before: float | None) -> None:
        self.process, self.url, self._log = process, f"http://127.0.0.1:{port}", log
        self._gpu_mib_before = gpu_mib_before

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with _direct.open(request, timeout=REQUEST_SECONDS) as response:
                return json.loads(response.read().decode("utf-8", "replace"))
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"llama-server refused {route}: {error.read().decode('utf-8', 'replace')}") from None
        except OSError as error:
            raise self._failure(f"stopped answering ({error})") from None

    def gpu_mib(self) -> float | None:
        """How much the GPUs' used memory has grown since before the start; None without an NVIDIA GPU."""
        used = _gpu_mib_used()
        return None if used is None or self._gpu_mib_before is None else used - self._gpu_mib_before

    def host_mib(self) -> float | None:
        """The resident size, mapped model files included; None where there is no /proc."""
        status = Path(f"/proc/{self.process.pid}/status")
        resident = re.search(r"VmRSS:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return int(resident[1]) / 1024 if resident else None

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None:
            with contextlib.suppress(OSError), _direct.open(self.url + "/health", timeout=5):
                return
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {START_SECONDS} s")
            time.sleep(0.05)
        raise self._failure(f"exited with status {self.process.returncode}")

    def _failure(self, what: str) -> RuntimeError:
        tail = self._log.read_text("utf-8", "replace").splitlines()[-12:]
        return RuntimeError("\n  ".join([f"llama-server {what}; its log ends:", *tail]))


def environment(program: Path) -> dict[str, str]:
    """A build that was copied from elsewhere finds its own libraries first, and never those of the other build."""
    libraries = filter(None, [str(program.resolve().parent), os.environ.get("LD_LIBRARY_PATH")])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries), "PATH": search_path()}


@contextlib.contextmanager
def running(program: Path, arguments: Sequence[str], log: Path | None = None) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(program.resolve()), *arguments, "--host", "127.0.0.1", "--port", str(port)]
    env, gpu_mib_before = environment(program), _gpu_mib_used()
    with tempfile.TemporaryDirectory() as scratch:
        log = log or Path(scratch, "server.log")
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)
        try:
            server = Server(process, port, log, gpu_mib_before)
            server.wait_until_healthy()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def query_gpus(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip().splitlines()
    except (OSError, subprocess.CalledProcessError):
        return []


def _gpu_mib_used() -> float | None:
    used = [float(value) for value in query_gpus("memory.used") if value.strip().isdecimal()]
    return sum(used) if used else None
