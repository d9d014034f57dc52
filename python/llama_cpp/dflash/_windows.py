"""What Windows needs and other systems do by themselves. Elsewhere, none of these does anything."""

from __future__ import annotations

import ctypes
import io
import os
import struct
import sys
from pathlib import Path

_EXTENDED_LIMITS = 9  # a JOBOBJECTINFOCLASS
_KILL_ON_JOB_CLOSE = 0x2000


def search_path() -> str:
    """PATH, after the folder of NVIDIA's packages: a DLL cannot name where those are that it needs."""
    cuda = Path(__file__).parents[2] / "nvidia" / "cu13" / "bin" / "x86_64"
    folders = [str(cuda)] if sys.platform == "win32" and cuda.is_dir() else []
    return os.pathsep.join([*folders, *os.get_exec_path()])


def end_children_with_us() -> None:
    """Whoever kills a launcher means its program, which would otherwise keep the port and the GPU's memory."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # open until this process ends
        limits = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE)
        if not (
            kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
            and kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())


def print_in_utf8() -> None:
    """A pipe or a file would get the system's code page, which lacks most scripts. llama-server reads UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
