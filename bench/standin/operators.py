"""Registers each of torch's operators for the stand-in: it is checked as CUDA would, counted, and run on the CPU."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from bench.standin.ledger import LEDGER
from train.paper.kernels import fused_attention
from train.paper.operators import ALLOCATIONS, tensors_in

aten = torch.ops.aten
_METADATA = {"set_", "resize_", "_unsafe_view", "is_set_to", "is_pinned", "record_stream", "detach_", "as_strided_"}
_METADATA |= {"squeeze_", "unsqueeze_", "t_", "transpose_", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
_WAITS |= {"bincount", "_linalg_check_errors", "_linalg_eigh", "allclose"}
_EFFICIENT = "_scaled_dot_product_efficient_attention"  # It has no CPU kernel.
_LIBRARY = torch.library.Library("aten", "IMPL")
_relabel = torch.ops.standin.relabel.default  # Gives the same bytes, on the other device.


class Generator(torch.Generator):
    """Draws on the host, and remembers the device that it was asked for."""

    places: ClassVar[dict[int, torch.device]] = {}  # By address, since a kernel is handed another Python object.

    def __new__(cls, device: Any = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self.places[self._cdata] = torch.device(device)  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.places[self._cdata]  # type: ignore[attr-defined]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def compute(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Compute an operator on the host's side."""
    if name == "histc":  # Only CUDA's takes integers.
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if name == _EFFICIENT:
        return _efficient_attention(*args, **kwargs)
    return op(*args, **kwargs)


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *_: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    """Run the memory-efficient kernel, with its demands on the layout and its padded log-sum-exp."""
    if bias.shape != (*query.shape[:3], key.shape[2]) or bias.dtype != query.dtype:
        LEDGER.fail("attn_bias has the wrong shape or dtype")
    for each in (query, key, value, bias):
        if each.stride(-1) != 1 or any(stride * each.itemsize % 16 for stride in each.stride()[:-1]):
            LEDGER.fail("an input of the memory-efficient attention is not correctly aligned")
    output, totals = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=scale)
    seed = torch.zeros((), dtype=torch.long)
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    return output, torch.nn.functional.pad(totals, (0, -totals.shape[-1] % 32), value=torch.inf), seed, seed.clone()


kernel = compute  # A driver may replace it.


def _check_copy(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "copy_":
        source = args[1]
        to_device = args[0].is_cuda
    else:
        source = args[0]
        to_device = (kwargs.get("device") or source.device).type == "cuda"
    blocks = not (kwargs.get("non_blocking") or args[2:] == (True,))
    crosses = torch.is_tensor(source) and source.is_cuda != to_device and source.numel()
    if crosses and (blocks or LEDGER.graph is not None):
        LEDGER.wait("to-device" if to_device else "to-host")
    return to_device


def _check_indices(name: str, args: Any) -> None:
    if not args[0].is_cuda:
        LEDGER.fail("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    for index in tensors_in(args[1]):
        if not index.is_cuda:
            LEDGER.wait("host-index")
        elif index.dtype == torch.bool and (name == "index" or args[2].numel() > 1):
            LEDGER.wait("mask")


def _check(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Raise where CUDA would, count where it would wait, and return whether the result belongs on the device."""
    generator = kwargs.get("generator")
    if generator is not None and Generator.places.get(generator._cdata, generator.device).type != "cuda":
        LEDGER.fail("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in ("copy_", "_to_copy"):
        return _check_copy(name, args, kwargs)
    given = tensors_in([args, list(kwargs.values())])
    if name in _INDEXING:
        _check_indices(name, args)
        given = tensors_in(args[2:])
    elif op._schema.is_mutable and not tensors_in(kwargs.get("out", args[0]))[0].is_cuda:
        LEDGER.fail(f"Expected all tensors to be on the same device, but {name} writes to the cpu")
    if "device" not in kwargs and any(not each.is_cuda and each.ndim for each in given):
        LEDGER.fail(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
    if name in _WAITS or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        LEDGER.wait(name)
    if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:  # torch then loops over the groups on the host.
        LEDGER.wait(name)
    device = kwargs.get("device")
    return device is None or device.type == "cuda"


def _run(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    on_device = _check(op, name, args, kwargs)
    originals: dict[int, Tensor] = {}

    def to_host(tensor: Tensor) -> Tensor:
        host = _relabel(tensor) if tensor.is_cuda else tensor
        originals[id(host)] = tensor
        return host

    def from_host(host: Tensor) -> Tensor:
        original = originals.get(id(host))
        if original is None:
            return _relabel(host) if on_device else host
        return original if original.shape == host.shape else original.set_(_relabel(host))  # An `out` was resized.

    args = map_tensors(to_host, args)
    kwargs = {key: map_tensors(to_host, value) for key, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    call = functools.partial(kernel, op, name, *args, **kwargs)
    result = call()
    if name not in ALLOCATIONS:
        if LEDGER.graph is None:
            LEDGER.counts["launches"] += 1
        else:
            LEDGER.graph.append((call, [each for each in tensors_in(result) if id(each) not in originals]))
        for observer in LEDGER.observers:
            observer(op, args, result)
    return map_tensors(from_host, result)


def register() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    shared_keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    with warnings.catch_warnings(action="ignore"):
        for full in torch._C._dispatch_get_all_op_names():
            if not full.startswith("aten::") or not any(has_kernel(full, key) for key in ("CPU", *shared_keys)):
                continue
            name, _, overload = full.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            if not (op.is_view or name in _METADATA):
                _LIBRARY.impl(op, functools.partial(_run, op, name), "CUDA")
            elif has_kernel(full, "CPU"):  # It touches no values, so the CPU's kernel does.
                _LIBRARY.impl(op, functools.partial(op._op_dk, torch._C.DispatchKey.CPU), "CUDA")
        efficient = getattr(aten, _EFFICIENT).default
        _LIBRARY.impl(efficient, functools.partial(_run, efficient, _EFFICIENT), "CUDA")
        for key in ("CUDA", "AutogradCUDA"):
            _LIBRARY.impl("scaled_dot_product_attention", fused_attention, key)
