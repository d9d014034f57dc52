"""One work tree, kept in step with its patches."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tools.worktree import overlay, patchfile, pins
from tools.worktree.gitrepo import Repo, WorktreeError

ROOT = Path(__file__).resolve().parents[2]
ENGINE_FOLDERS = {"engine": "", "examples": "examples"}
PYTHON_FOLDERS = {"python": ""}


@dataclass(frozen=True)
class Tree:
    """One upstream project: its pin, our patches and files, and the repository in which they meet."""

    pin: pins.Pin
    folders: Mapping[str, str]
    root: Path
    dest: Path
    sdist: Path | None = None

    @property
    def repo(self) -> Repo:
        return Repo(self.dest / self.pin.name)

    @property
    def patch_dir(self) -> Path:
        return self.root / "patches" / self.pin.name

    @property
    def own_files(self) -> dict[str, Path]:
        return overlay.own_files(self.root, self.folders)

    def patches(self) -> list[patchfile.Patch]:
        return [patchfile.parse(name, text) for name, text in patchfile.read_files(self.patch_dir).items()]

    def make(self, force: bool = False) -> None:
        self._open([])
        head = self.repo.commit_of("HEAD")
        synced_head, patches_changed = self._last_sync()
        edited = head is not None and (head != synced_head or self._dirty())
        if head is not None and not force and self._exported() == patchfile.read_files(self.patch_dir):
            self._record_sync()
        elif head is None or force or patches_changed:
            if edited and not force:
                raise WorktreeError(
                    f"{self.patch_dir} has changed, and {self.repo.path} has edits that were not exported: "
                    "save them on a branch, then run `make --force`"
                )
            # Going straight from the old series to the new one rewrites only the files that differ between them.
            new_head = patchfile.to_commits(self.repo, self.pin.commit, self.patches())
            self.repo.git("checkout", "--quiet", *(["--force"] if force else []), "-B", "main", new_head)
            self._record_sync()
        if self.has_unexported_edits():
            print(f"{self.repo.path} keeps edits that are not in {self.patch_dir}")
        self.link()

    def link(self) -> None:
        self._require_tree()
        overlay.link(self.repo, self.own_files)

    def export(self, force: bool = False) -> None:
        self._require_tree()
        files = self._exported()
        if not force and self._last_sync()[1] and files != patchfile.read_files(self.patch_dir):
            raise WorktreeError(
                f"{self.patch_dir} has changed since {self.repo.path} was made, and exporting would undo that: "
                "run `make` first, or `export --force`"
            )
        patchfile.write_files(self.patch_dir, files)
        self._record_sync()
        print(f"{self.patch_dir}: {len(files)} patches" + ("; uncommitted edits are left out" if self._dirty() else ""))

    def series(self, out: Path) -> None:
        out = out / self.pin.name
        if any(out.glob("*.patch")):
            raise WorktreeError(f"{out} already holds patches: name an empty folder")
        self._require_ownership()
        self._open([])
        head = patchfile.to_commits(self.repo, self.pin.commit, self.patches(), self.own_files)
        options = ["--quiet", "--no-signature", "--output-directory", str(out.resolve())]
        self.repo.git("format-patch", *options, f"--base={self.pin.commit}", f"{self.pin.commit}..{head}")
        print(f"{out}: {len(self.patches())} patches for `git am` on {self.pin.commit}")

    def check(self) -> None:
        """Apply the patches to the bare pin in a scratch repository, and export them again."""
        if self.repo.commit_of("HEAD") and self.has_unexported_edits():
            raise WorktreeError(f"{self.repo.path} has edits that are not in {self.patch_dir}: commit and export them")
        self._require_ownership()
        with tempfile.TemporaryDirectory() as scratch:
            fresh = replace(self, dest=Path(scratch))
            fresh._open([self.repo.path])
            head = patchfile.to_commits(fresh.repo, self.pin.commit, self.patches())
            exported = patchfile.render(patchfile.from_commits(fresh.repo, self.pin.commit, head))
        differing = sorted({name for name, _ in exported.items() ^ patchfile.read_files(self.patch_dir).items()})
        if differing:
            raise WorktreeError(f"{', '.join(differing)} would change on export: run `make`, then `export`")
        print(f"{self.pin.name}: {len(exported)} patches apply and export back unchanged")

    def has_unexported_edits(self) -> bool:
        return self.repo.commit_of("HEAD") != self._last_sync()[0] or self._dirty()

    def _open(self, clones: list[Path]) -> None:
        path = self.repo.path
        if not (path / ".git").is_dir():
            if path.exists() and any(path.iterdir()):
                raise WorktreeError(f"{path} exists and is not a work tree: move it away")
            path.mkdir(parents=True, exist_ok=True)
            self.repo.git("init", "--quiet")
        pins.fetch_pin(self.pin, self.repo, [*clones, self.root / self.pin.name], self.sdist)

    def _require_tree(self) -> None:
        if not self.repo.commit_of("HEAD"):
            raise WorktreeError(f"there is no work tree at {self.repo.path}: run `make` first")

    def _require_ownership(self) -> None:
        patches, paths = self.patches(), list(self.own_files)
        if "engine" not in self.folders:  # our command line and its models are not for upstream
            paths = patchfile.matching([glob for patch in patches for glob in patch.adds], paths)
        faults = patchfile.ownership_faults(patches, paths)
        if faults:
            raise WorktreeError("\n".join(faults))

    def _dirty(self) -> bool:
        return bool(self.repo.git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))

    def _exported(self) -> dict[str, str]:
        return patchfile.render(patchfile.from_commits(self.repo, self.pin.commit, "HEAD"))

    # The tree remembers the last moment at which it and patches/ agreed, which tells whose edits are the newer ones.

    @property
    def _sync_file(self) -> Path:
        return self.repo.path / ".git" / "last-sync"

    def _patch_digest(self) -> str:
        files = patchfile.read_files(self.patch_dir)
        return hashlib.sha256(json.dumps(files).encode()).hexdigest() if files else "none"

    def _record_sync(self) -> None:
        self._sync_file.write_text(f"{self.repo.commit_of('HEAD')} {self._patch_digest()}\n")

    def _last_sync(self) -> tuple[str, bool]:
        """The tree's commit at that moment, and whether patches/ has changed since."""
        head, digest = self._sync_file.read_text().split() if self._sync_file.exists() else (self.pin.commit, "none")
        return head, digest != self._patch_digest()
