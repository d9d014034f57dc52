"""A patch series on disk, and the commits that it stands for.

A patch file is a mail that `git am` accepts, less everything that changes when a series is rebased: hashes, dates and
the patch's number. A line `Adds: PATH-OR-GLOB` in its message names overlay files that belong to the patch.
"""

from __future__ import annotations

import fnmatch
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.worktree.gitrepo import Repo, WorktreeError, decode, encode

_ADDS = re.compile(r"^Adds:[ \t]*(\S.*?)[ \t]*$\n?", re.MULTILINE)
_MAIL = re.compile(
    r"From: (?P<author>[^\n]*) <(?P<email>[^\n]*)>\nSubject: \[PATCH\] (?P<message>.*?)\n---\n(?P<diff>diff --git .*)?",
    re.DOTALL,
)
_BLOB_HASHES = re.compile(r"^index [0-9a-f]+\.\.[0-9a-f]+.*\n(?!GIT binary patch)", re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    author: str
    email: str
    message: str
    diff: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def message_without_adds(self) -> str:
        return _ADDS.sub("", self.message).strip()

    @property
    def adds(self) -> list[str]:
        return _ADDS.findall(self.message)

    def text(self) -> str:
        return f"From: {self.author} <{self.email}>\nSubject: [PATCH] {self.message}\n---\n{self.diff}"


def file_names(patches: Sequence[Patch]) -> list[str]:
    slugs = (re.sub(r"[^a-z0-9]+", "-", patch.subject.lower())[:56].strip("-") for patch in patches)
    return [f"{number:04}-{slug}.patch" for number, slug in enumerate(slugs, 1)]


def render(patches: Sequence[Patch]) -> dict[str, str]:
    return {name: patch.text() for name, patch in zip(file_names(patches), patches)}


def read_files(folder: Path) -> dict[str, str]:
    return {path.name: decode(path.read_bytes()) for path in sorted(folder.glob("*.patch"))}


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    present = read_files(folder)
    for name in present.keys() - files.keys():
        (folder / name).unlink()
    for name, text in files.items():
        if present.get(name) != text:
            (folder / name).write_bytes(encode(text))


def parse(name: str, text: str) -> Patch:
    mail = _MAIL.fullmatch(text)
    if mail is None:
        raise WorktreeError(f"{name} was not written by `export`: `git am` it in the work tree, then export")
    return Patch(mail["author"], mail["email"], mail["message"], mail["diff"] or "")


def from_commits(repo: Repo, base: str, head: str) -> list[Patch]:
    """The commits from `base` to `head`. Only plumbing is used, which ignores the user's diff settings."""
    patches = []
    parent = base
    for line in repo.git("rev-list", "--reverse", "--parents", f"{base}..{head}").splitlines():
        commit, *parents = line.split()
        if parents != [parent]:
            raise WorktreeError(f"the history of {repo.path} is not one line above the pin: rebase it on {base}")
        header = repo.git("rev-list", "-1", "--format=%an%n%ae%n%B", commit)
        _, author, email, message = header.split("\n", 3)
        diff = repo.git("diff-tree", "--patch", "--binary", "--no-renames", parent, commit)
        patches.append(Patch(author, email, message.strip(), _BLOB_HASHES.sub("", diff)))
        parent = commit
    return patches


def to_commits(repo: Repo, base: str, patches: Sequence[Patch], new_files: Mapping[str, Path] | None = None) -> str:
    """Commit `patches` on `base` without touching any checked-out file, and return the last commit.

    The same patches always give the same hashes. With `new_files`, each commit holds the files that its patch adds.
    """
    date = repo.git("rev-list", "-1", "--format=%cI", base).split()[-1]
    head = base
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
        repo.git("read-tree", base, env=index)
        for name, patch in zip(file_names(patches), patches):
            if patch.diff:
                try:
                    repo.git("apply", "--cached", "--whitespace=nowarn", stdin=patch.diff, env=index)
                except WorktreeError as error:
                    raise WorktreeError(f"{name} does not apply: {error}") from None
            message = patch.message
            if new_files is not None:
                message = patch.message_without_adds
                for path in matching(patch.adds, new_files):
                    blob = repo.git("hash-object", "-w", "--no-filters", new_files[path]).strip()
                    mode = "100755" if new_files[path].stat().st_mode & 0o100 else "100644"
                    repo.git("update-index", "--add", "--cacheinfo", mode, blob, path, env=index)
            identity = {
                f"GIT_{role}_{field}": value
                for role in ("AUTHOR", "COMMITTER")
                for field, value in (("NAME", patch.author), ("EMAIL", patch.email), ("DATE", date))
            }
            tree = repo.git("write-tree", env=index).strip()
            head = repo.git(
                "commit-tree", "--no-gpg-sign", "-p", head, tree, stdin=message + "\n", env=identity
            ).strip()
    return head


def matching(globs: Iterable[str], paths: Iterable[str]) -> list[str]:
    """The `paths` that `Adds:` lines name. A line may name a folder, and may start with `engine/`."""
    patterns = [glob.removeprefix("engine/").rstrip("/") for glob in globs]
    return [path for path in paths if any(fnmatch.fnmatchcase(path, p) or path.startswith(p + "/") for p in patterns)]


def ownership_faults(patches: Sequence[Patch], paths: Sequence[str]) -> list[str]:
    """What stands in the way of every overlay file belonging to exactly one patch."""
    faults = []
    owners: dict[str, list[str]] = {path: [] for path in paths}
    for name, patch in zip(file_names(patches), patches):
        faults += [f"{name}: `Adds: {glob}` names no file" for glob in patch.adds if not matching([glob], paths)]
        for path in matching(patch.adds, paths):
            owners[path].append(name)
    for path, names in owners.items():
        if not names:
            faults.append(f"{path} belongs to no patch: name it in an `Adds:` line of a commit message")
        elif len(names) > 1:
            faults.append(f"{path} belongs to several patches: {', '.join(names)}")
    return faults
