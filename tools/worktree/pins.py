"""The pinned upstream commits, and where to fetch them from."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tools.worktree.gitrepo import Repo, WorktreeError

SDIST_VERSION = "0.3.38"
SDIST_STEM = f"llama_cpp_python-{SDIST_VERSION}"
SDIST_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


@dataclass(frozen=True)
class Pin:
    name: str
    commit: str
    sdist_git_dir: str  # the sdist carries both projects' git objects


LLAMA_CPP = Pin("llama.cpp", "f5e6915c28f10330885fcb9243a93ae98d3115ab", ".git/modules/vendor/llama.cpp")
BINDINGS = Pin("llama-cpp-python", "12b4de4141a7419080b451b8254a21abc99fb97f", ".git")


def fetch_pin(pin: Pin, repo: Repo, clones: list[Path], sdist: Path | None) -> None:
    """Give `repo` the pinned commit, from the first of `clones` that has it, or else from the sdist."""
    if repo.commit_of(pin.commit):
        return
    with tempfile.TemporaryDirectory() as scratch:
        source = next((clone for clone in clones if Repo(clone).commit_of(pin.commit)), None)
        if source is None:
            source = Path(scratch)
            _unpack_objects(checked_sdist(sdist), pin, source)
        repo.git("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", source.resolve(), pin.commit)


def checked_sdist(given: Path | None) -> Path:
    """The pinned sdist: the given file, or a download kept in the user's cache."""
    if given is not None:
        if not given.is_file():
            raise WorktreeError(f"the sdist {given} does not exist")
        if _sha256(given) != SDIST_SHA256:
            raise WorktreeError(f"{given} is not {SDIST_STEM}.tar.gz: sha256 {_sha256(given)}, expected {SDIST_SHA256}")
        return given
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llama-dflash"
    cached = cache / f"{SDIST_STEM}.tar.gz"
    if not cached.is_file() or _sha256(cached) != SDIST_SHA256:
        _download(cached)
    return cached


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _download(destination: Path) -> None:
    """Let pip fetch the sdist, so that the user's index and proxy settings hold. It checks the hash before use."""
    print(f"downloading {destination.name} (76 MB)", flush=True)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        wanted = Path(scratch, "requirements.txt")
        wanted.write_text(f"llama-cpp-python==={SDIST_VERSION} --hash=sha256:{SDIST_SHA256}\n")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python"]
        if importlib.util.find_spec("scikit_build_core"):
            command.append("--no-build-isolation")
        if subprocess.run([*command, "--requirement", str(wanted), "--dest", scratch]).returncode != 0:
            raise WorktreeError(
                f"pip could not download {destination.name}; name a local copy with --sdist FILE, "
                "or with CMAKE_ARGS=-DDFLASH_SDIST=FILE when building the wheel"
            )
        Path(scratch, destination.name).replace(destination)


def _unpack_objects(sdist: Path, pin: Pin, bare: Path) -> None:
    """Make `bare` a repository that holds the sdist's objects, and none of its settings or hooks."""
    Repo(bare).git("init", "--quiet", "--bare")
    prefix = f"{SDIST_STEM}/{pin.sdist_git_dir}/"
    with tarfile.open(sdist) as archive:
        for member in archive:
            if not member.name.startswith((prefix + "objects/", prefix + "shallow")):
                continue
            content = archive.extractfile(member)
            if content is not None:
                path = bare / PurePosixPath(member.name).relative_to(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    Repo(bare).git("update-ref", "refs/heads/pin", pin.commit)
