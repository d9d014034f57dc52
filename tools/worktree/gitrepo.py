"""Run git in one repository."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# A hook or `git rebase --exec` exports these, and they would point every command at the outer repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


class WorktreeError(Exception):
    """A failure that the user can act on; it is printed without a traceback."""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    """Keep line ends and invalid UTF-8 as they are: a patch must match its file byte for byte."""
    return data.decode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Repo:
    path: Path

    def git(self, *args: str | Path, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        # The ceiling stops git from falling through to an enclosing repository, where `apply` does nothing.
        inherited["GIT_CEILING_DIRECTORIES"] = str(self.path.resolve().parent)
        command = ["git", "-C", str(self.path), "-c", "core.autocrlf=false", "-c", "core.longpaths=true"]
        try:
            done = subprocess.run(
                [*command, *map(str, args)], input=encode(stdin), capture_output=True, env={**inherited, **(env or {})}
            )
        except FileNotFoundError:
            raise WorktreeError("git is needed to apply the patches, and it is not on PATH") from None
        if done.returncode != 0:
            raise WorktreeError(f"git {args[0]} failed in {self.path}: {decode(done.stderr).strip()}")
        return decode(done.stdout)

    def commit_of(self, name: str) -> str | None:
        """The commit that `name` resolves to, or None where there is no such commit or no repository."""
        if not self.path.is_dir():
            return None
        try:
            return self.git("rev-parse", "--verify", "--quiet", name + "^{commit}").strip()
        except WorktreeError:
            return None

    def paths(self, *args: str) -> list[str]:
        """The file names that a listing command prints."""
        return [path for path in self.git(args[0], "-z", *args[1:]).split("\0") if path]
