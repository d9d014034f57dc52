"""Show the project's own files inside a work tree, as links that git ignores."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from tools.worktree.gitrepo import Repo, WorktreeError

# Work trees store this line and are read by it.
_HEADING = "# Links to the project's own files"


def own_files(root: Path, folders: Mapping[str, str]) -> dict[str, Path]:
    """Map each path in the work tree to its real file. `folders` maps the project's folders to their places there."""
    files = {}
    for folder, place in folders.items():
        for path in sorted((root / folder).rglob("*")):
            inner = path.relative_to(root / folder)
            if path.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in inner.parts):
                files[(Path(place) / inner).as_posix()] = path
    return files


def link(repo: Repo, files: Mapping[str, Path]) -> None:
    """Add missing links and remove stale ones. git's exclude file doubles as the record of what was linked."""
    tracked = sorted(files.keys() & set(repo.paths("ls-files")))
    if tracked:
        raise WorktreeError(f"{files[tracked[0]]} would replace {tracked[0]}, which {repo.path} tracks: use a patch")
    exclude = repo.path / ".git" / "info" / "exclude"
    users_rules, _, listing = (exclude.read_text("utf-8") if exclude.exists() else "").partition(_HEADING)
    linked = {line[1:] for line in listing.splitlines() if line.startswith("/")}
    for name, source in files.items():
        path = repo.path / name
        is_other_file = path.is_file() and not path.is_symlink() and not filecmp.cmp(path, source, shallow=False)
        if is_other_file and (name not in linked or path.stat().st_mtime > source.stat().st_mtime):
            raise WorktreeError(f"{path} has edits that {source} lacks: move them there, then delete it")
    for name in linked - files.keys():
        (repo.path / name).unlink(missing_ok=True)
    for name, source in files.items():
        _link_one(repo.path / name, source)
    exclude.parent.mkdir(exist_ok=True)
    exclude.write_text(users_rules + _HEADING + "\n" + "".join(f"/{name}\n" for name in files), "utf-8")


def _link_one(path: Path, source: Path) -> None:
    if path.is_symlink() and path.resolve() == source.resolve():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(source.resolve(), path.parent.resolve()))
    except (OSError, ValueError):  # Windows without the right to make links, or another drive
        shutil.copy2(source, path)
