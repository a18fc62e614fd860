"""Compiles and loads shim.cpp, and reads its counters of the device's memory."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("shim.cpp")


@functools.cache
def library() -> ctypes.CDLL:
    if "torch" in sys.modules:
        raise RuntimeError("Install the stand-in before importing torch, which looks for CUDA only once.")
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    root = Path(spec.origin).parent
    if any(root.glob("lib/*torch_cuda*")):
        raise RuntimeError("The stand-in needs a CPU build of torch, and this one is built for CUDA.")
    key = hashlib.sha256(f"{_SOURCE.read_text()}{root}{importlib.metadata.version('torch')}".encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftsmith", f"standin-{key[:12]}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # Another process may be compiling it too.
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include"]
        links = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["c++", _SOURCE, "-o", partial, *flags, *links], check=True)
        partial.replace(path)
    return ctypes.CDLL(str(path))


def live_bytes() -> ctypes.c_int64:
    return ctypes.c_int64.in_dll(library(), "live_bytes")


def peak_bytes() -> ctypes.c_int64:
    return ctypes.c_int64.in_dll(library(), "peak_bytes")
