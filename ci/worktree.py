#!/usr/bin/env python3
"""`python -m tools.worktree`, from any folder."""

import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])
runpy.run_module("tools.worktree", run_name="__main__")
