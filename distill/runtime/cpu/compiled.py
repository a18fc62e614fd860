"""Compiles kernels.cpp for this processor, once, and loads it. `runtime.kernels=native` selects these kernels."""

import ctypes
import functools
import os
import shlex
import subprocess
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

from distill import first_line, log
from distill.files import atomic, digest, user_cache

COMPILED = "native"  # Their name in `runtime.kernels`.
LANES = 8
PANEL = 2 * LANES
_FLAGS = ["-O3", "-std=c++17", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC"]


class Matrix(ctypes.Structure):
    """Mirrors `Matrix` in kernels.cpp."""

    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("gated", c_int64),
        ("bf16", c_int64),
        ("scales", c_void_p),
    )


class LayerWeights(ctypes.Structure):
    """Mirrors `Layer` in kernels.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "side_norm", "q_norm", "k_norm")),
        *((name, c_int64) for name in ("heads", "kv_heads", "dim", "window")),
        *((name, c_float) for name in ("scale", "eps")),
    )


@functools.cache
def library() -> ctypes.CDLL | None:
    """Load the kernels, building them if need be. Return None where there is no C++ compiler with OpenMP."""
    main_file = Path(__file__).with_name("kernels.cpp")
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    try:
        # The predefined macros name the instruction set, so different CPUs that share a home get their own builds.
        macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
        texts = [file.read_text() for file in sorted(main_file.parent.glob("*.cpp"))]
        path = user_cache() / "kernels" / f"{digest([texts, compiler, sorted(macros.splitlines())])}.so"
        if not path.exists():
            with atomic(path) as scratch:
                _run([*compiler, "-shared", str(main_file), "-o", str(scratch)])
        kernels = ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("The compiled CPU kernels did not build, so decoding will be slower: %s", first_line(error))
        return None
    kernels.linear.argtypes = [ctypes.POINTER(Matrix), *[c_void_p] * 3, *[c_int64] * 2]
    kernels.decoder_layer.argtypes = [ctypes.POINTER(LayerWeights), *[c_void_p] * 9, *[c_int64] * 6]
    kernels.has_bf16.restype = kernels.has_int16.restype = ctypes.c_bool
    if kernels.has_int16():
        kernels.pack_int16.argtypes = [c_void_p, *[c_int64] * 3, ctypes.c_bool, c_void_p, c_void_p, c_int64]
        kernels.multiply_int16.argtypes = [ctypes.POINTER(Matrix), *[c_void_p] * 4, *[c_int64] * 2]
    return kernels


def require_library() -> ctypes.CDLL:
    kernels = library()
    assert kernels is not None, "Runtime.choose offers the compiled kernels only where they build"
    return kernels


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
