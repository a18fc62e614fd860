"""Lists the GPUs that a plan on paper knows, and says what an operator takes on one."""

import re
from dataclasses import dataclass

from distill import require

# The shares of a data sheet's figures that large operators reach on an H100. Other GPUs are taken to reach the same.
_FLOPS_SHARE = 0.66
_ATTENTION_SHARE = 1 / 3  # Of the speed of a matrix product.
_KERNEL_SECONDS = 2e-6  # The least that a kernel takes.
_USABLE_SHARE = 0.92  # Of the memory. The rest goes to CUDA's context and to gaps between tensors.

# These three are fitted to the one H100 run in docs/results.md, so its figures that they decide do not test them.
_BANDWIDTH_SHARE = 0.8  # From the time to read the weights once.
LAUNCH_SECONDS = 20e-6  # The host's time for an operator that no CUDA graph holds. From the pass without graphs.
HOST_BYTES = 1e9  # A second, between the device and a file. From what the replies took beyond their passes.


@dataclass(frozen=True)
class Gpu:
    """Holds a GPU's figures from its data sheet."""

    name: str
    memory_gb: float  # In 1e9 bytes, as CUDA reports it.
    teraflops: float  # Dense, in bf16.
    terabytes: float  # A second, from its memory.
    link_gb: float  # A second, one way, to another GPU of its node.
    groups_experts: bool = False  # Whether a CUDA graph can hold a grouped product there.

    @property
    def usable_bytes(self) -> int:
        return round(_USABLE_SHARE * 1e9 * self.memory_gb)

    @property
    def flops(self) -> float:
        return _FLOPS_SHARE * 1e12 * self.teraflops

    @property
    def bandwidth(self) -> float:
        return _BANDWIDTH_SHARE * 1e12 * self.terabytes

    def kernel_seconds(self, flops: float, moved: float, is_attention: bool = False) -> float:
        """Return the time of a kernel, which either its arithmetic or the bytes that it has `moved` bound."""
        speed = _ATTENTION_SHARE * self.flops if is_attention else self.flops
        return _KERNEL_SECONDS + max(flops / speed, moved / self.bandwidth)

    def summing_seconds(self, size: float, devices: int) -> float:
        """Return the time to sum `size` bytes over some devices, in a ring."""
        return 2 * (devices - 1) * (_KERNEL_SECONDS + size / devices / (_BANDWIDTH_SHARE * 1e9 * self.link_gb))


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("l4", memory_gb=23.6, teraflops=121, terabytes=0.3, link_gb=32),
        Gpu("a10g", memory_gb=23.7, teraflops=70, terabytes=0.6, link_gb=32),
        Gpu("rtx4090", memory_gb=25.3, teraflops=165, terabytes=1.0, link_gb=32),
        Gpu("rtx5090", memory_gb=33.7, teraflops=209, terabytes=1.79, link_gb=64),
        Gpu("a100-40gb", memory_gb=42.4, teraflops=312, terabytes=1.55, link_gb=300),
        Gpu("l40s", memory_gb=47.7, teraflops=362, terabytes=0.86, link_gb=32),
        Gpu("a100", memory_gb=85.1, teraflops=312, terabytes=2.04, link_gb=300),
        Gpu("h100", memory_gb=85.0, teraflops=989, terabytes=3.35, link_gb=450, groups_experts=True),
        Gpu("h200", memory_gb=150.1, teraflops=989, terabytes=4.8, link_gb=450, groups_experts=True),
        Gpu("b200", memory_gb=191.5, teraflops=2250, terabytes=8.0, link_gb=900, groups_experts=True),
    )
}


def find_gpu(name: str) -> Gpu:
    """Return the GPU of a name in any letter case and punctuation. The name may end with the size, as in h100-80gb."""
    spellings = {_bare(gpu.name): gpu for gpu in GPUS.values()} | {"a10080gb": GPUS["a100"], "h10080gb": GPUS["h100"]}
    require(_bare(name) in spellings, f"plan.device is {name}; use one of {', '.join(GPUS)}.")
    return spellings[_bare(name)]


def _bare(name: str) -> str:
    return re.sub("[ ._-]", "", name.lower())
