"""Chooses the runtime, and reads the device's clock and free memory."""

import ctypes
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import psutil
import torch
from torch import Tensor, nn

from distill import UserError, require
from distill.runtime.cpu import compiled, int16
from distill.runtime.cpu.compiled import COMPILED
from distill.runtime.cpu.matmul import fastest_products, processor
from distill.runtime.cpu.onednn import has_onednn
from distill.runtime.mixed import cpu_forwards

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}
KERNELS = (COMPILED, "onednn", "stock")  # The fastest first.


@dataclass(frozen=True)
class Runtime:
    """Says where models run, in which precision, and on which kernels."""

    device: torch.device
    dtype: torch.dtype
    kernels: str
    cuda_graphs: bool
    attention: str = "sdpa"  # In training.
    training_precision: str | None = None  # None trains in `dtype`.
    hub_kernels: bool = False  # Whether the target may run kernels that it fetches from the Hub.

    @classmethod
    def choose(
        cls,
        device: str = "auto",
        precision: str = "auto",
        kernels: str = "auto",
        cuda_graphs: bool = True,
        attention: str = "sdpa",
        training_precision: str | None = None,
        hub_kernels: bool = False,
    ) -> "Runtime":
        """Resolve each `auto` to the fastest thing that works here."""
        place = _find_device(device)
        on_gpu = place.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(place)
            # cuDNN's attention plans anew for each length, and gave non-finite gradients under our masks in bf16.
            torch.backends.cuda.enable_cudnn_sdp(False)
        else:
            _keep_freed_memory()
        probes = precision == "auto" and not on_gpu  # A precision that the user chose holds for training too.
        if precision == "auto":
            precision = "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        usable = (name for name in (KERNELS if kernels == "auto" else [kernels]) if _can_run(name, place, precision))
        chosen = next(usable, "")
        require(chosen, f"runtime.kernels={kernels} cannot run on {place} in {precision} here. Use auto.")
        has_int16 = chosen == COMPILED and compiled.require_library().has_int16()
        if training_precision == "auto":
            training_precision = fastest_products(has_int16) if probes else None
        needs = "needs runtime.kernels=native and a CPU with AVX2"
        require(training_precision != "int16" or has_int16, f"runtime.training_precision=int16 {needs}. Use auto.")
        require(on_gpu or attention == "sdpa", "FlexAttention has no backward on a CPU. Use runtime.attention=sdpa.")
        return cls(
            device=place,
            dtype=PRECISIONS[precision],
            kernels=chosen,
            cuda_graphs=cuda_graphs and on_gpu,
            attention=attention,
            training_precision=training_precision,
            hub_kernels=hub_kernels and on_gpu,
        )

    @property
    def training_dtype(self) -> torch.dtype:
        """Return the dtype of a training pass. With int16, only the operands of matrix products leave fp32."""
        return PRECISIONS.get(self.training_precision or "", self.dtype)

    @property
    def has_bf16_kernels(self) -> bool:
        """Return whether a target that is evaluated in fp32 can multiply in bf16 for training."""
        return self.kernels == COMPILED and compiled.require_library().has_bf16()

    @property
    def rounded_products(self) -> str | None:
        """Return what the target's compiled layers multiply in for training, if that is not fp32."""
        offered = {"int16": self.kernels == COMPILED, "bf16": self.has_bf16_kernels}
        return self.training_precision if offered.get(self.training_precision or "") else None

    @property
    def matrix_library(self) -> ModuleType:
        """Return the module whose `matmul` and `addmm` the optimiser multiplies with."""
        return int16 if self.training_precision == "int16" else torch

    def linear_forwards(self, module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        """Return what replaces the `forward` of a module's layers in one training pass on a CPU, if that is faster."""
        if self.training_precision == "int16":
            return int16.int16_forwards(module)
        if self.device.type == "cpu" and self.training_dtype == torch.bfloat16:
            return cpu_forwards(module)
        return {}

    def autocast(self, training: bool = True) -> AbstractContextManager[object]:
        """Return a context in which an fp32 module computes in the precision of training, or else of evaluation."""
        dtype = self.training_dtype if training else self.dtype
        return torch.autocast(self.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def clock(self) -> float:
        """Return the time in seconds, once the device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # What torch has freed would count as used.
            return torch.cuda.mem_get_info(self.device)[0]
        return min(psutil.virtual_memory().available, _memory_limit() - psutil.Process().memory_info().rss)

    def describe(self) -> dict[str, object]:
        return {
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor(),
            "threads": torch.get_num_threads(),
            "precision": next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype),
            "kernels": self.kernels,
            "cuda_graphs": self.cuda_graphs,
        }


@contextmanager
def needing_memory(stage: str, fix: str) -> Iterator[None]:
    """Turn running out of GPU memory inside the block into a `UserError` that names the settings to lower."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU ran out of memory {stage}. {fix}") from None


def _can_run(kernels: str, device: torch.device, precision: str) -> bool:
    if kernels == "stock":
        return True
    if device.type == "cuda" or precision != "fp32":
        return False
    return compiled.library() is not None if kernels == COMPILED else has_onednn()


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    count = torch.cuda.device_count()
    index = 0
    if ":" in name:
        index = int(name.removeprefix("cuda:"))
    elif count:
        index = torch.cuda.current_device()  # Each rank has set its own.
    if index >= count:
        raise UserError(f"runtime.device={name}, but torch sees {count} GPUs. Use runtime.device=auto.")
    return torch.device("cuda", index)


def _memory_limit() -> int:
    """Return the memory limit of a container or a SLURM job, which the host's free memory says nothing about."""
    limits = [sys.maxsize]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":")[-1].lstrip("/"))
        files = [Path("/sys/fs/cgroup") / folder / "memory.max" for folder in (group, *group.parents)]
        texts = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


@contextmanager
def returning_memory() -> Iterator[None]:
    """Give freed tensors back to the system at once. Where their sizes keep growing, kept ones are never used again."""
    _keep_freed_memory(1 << 20)
    try:
        yield
    finally:
        _keep_freed_memory()


def _keep_freed_memory(largest: int = 32 << 20) -> None:
    """Stop glibc from returning mid-sized tensors to the system: each new one would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, largest)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.malloc_trim(0)
