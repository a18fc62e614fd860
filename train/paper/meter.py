"""Makes the meta device stand for a GPU, with a clock and a count of its memory.

Tensors there have shapes and no values. A value that the host reads is 0, or True if it is a truth value.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from train.paper.gpus import LAUNCH_SECONDS, Gpu
from train.paper.operators import ALLOCATIONS, Work, count_work, tensors_in

META = torch.device("meta")
_NO_KERNEL = ALLOCATIONS | {"_unsafe_view", "lift_fresh"}


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Clock:
    """Times kernels on a GPU. The host sends them while the device works, so between two waits the slower counts."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.launch_seconds = LAUNCH_SECONDS
        self.devices = 1  # That share each kernel.
        self.flops = 0.0
        self._past = 0.0
        self._host = 0.0
        self._device = 0.0

    def run(self, work: Work) -> None:
        self.flops += work.flops
        self._host += self.launch_seconds
        self._device += self.gpu.kernel_seconds(work.flops / self.devices, work.moved / self.devices, work.is_attention)

    def wait(self) -> float:
        """Let the device finish, and return the time in seconds."""
        self._past += max(self._host, self._device)
        self._host = self._device = 0.0
        return self._past

    @contextmanager
    def launching(self, seconds: float, devices: int = 1) -> Iterator[None]:
        """Within the block, the host takes `seconds` for an operator, and so many `devices` share its work."""
        before = self.launch_seconds, self.devices
        self.launch_seconds = seconds
        self.devices = devices
        try:
            yield
        finally:
            self.launch_seconds, self.devices = before


class Meter(TorchDispatchMode):
    """Within its `with` block, gives the meta device's operators to a clock, and counts its tensors' bytes."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.clock = clock
        self.live = 0
        self.peak = 0
        self._held = weakref.WeakSet[torch.UntypedStorage]()
        self._layouts: dict[Hashable, Any] = {}

    def reset_peak(self) -> None:
        self.peak = self.live

    def add(self, size: int) -> None:
        """Count bytes as taken, or as freed if `size` is negative."""
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in([args, list(kwargs.values())])
        if func.is_view or not (kwargs.get("device") == META or any(tensor.is_meta for tensor in given)):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if (value := _value_for_host(name, args, kwargs)) is not None:
            self.clock.wait()
            return value
        result = self._result(func, args, kwargs)
        for tensor in tensors_in(result):
            self._hold(tensor)
        if name not in _NO_KERNEL and torch.Tag.inplace_view not in func.tags:
            self.clock.run(count_work(name, args, result))
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return an operator's result. torch works out shapes in Python, slowly, so each is worked out once."""
        name = func.overloadpacket.__name__
        if torch.Tag.inplace_view in func.tags or name in _NO_KERNEL or "out" in kwargs:
            return func(*args, **kwargs)
        if name.endswith("_"):  # It works in place.
            return args[0] if func._schema.returns else None
        if name == "_grouped_mm":  # torch's own rule takes only bf16.
            return _grouped_result(args[0], args[1], args[2] if len(args) > 2 else kwargs["offs"])
        key = func, _each(_layout, (args, tuple(kwargs.items())), Tensor)
        if key not in self._layouts:
            self._layouts[key] = _each(_layout, func(*args, **kwargs), Tensor)
        return _each(_allocate, self._layouts[key], _Layout)

    def _hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_meta and storage not in self._held:
            self._held.add(storage)
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())


def parameter_on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Move a new parameter before it gets its first values, which for a large draft would take minutes."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to(META), parameter.requires_grad)


def _value_for_host(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what the host gets if this operator reads from the device, and otherwise None."""
    if name in ("equal", "allclose"):
        return True
    if name == "_local_scalar_dense":
        return _filler(args[0].dtype, ()).item()
    if name == "_to_copy" and kwargs.get("device", META) != META:
        return _filler(kwargs.get("dtype") or args[0].dtype, args[0].shape)
    if name == "copy_" and not args[0].is_meta:
        return args[0].copy_(_filler(args[0].dtype, ()))
    return None


def _filler(dtype: torch.dtype, shape: Any) -> Tensor:
    return torch.full(shape, dtype == torch.bool, dtype=dtype)


def _grouped_result(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = (len(offsets),) if left.ndim == right.ndim == 2 else ()  # A gradient for each expert's weights.
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _allocate(layout: _Layout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=META)


def _each(change: Callable[[Any], Any], value: Any, kind: type) -> Any:
    """Change everything of a kind in nested sequences, which become tuples."""
    if isinstance(value, kind):
        return change(value)
    return tuple(_each(change, each, kind) for each in value) if isinstance(value, list | tuple) else value
