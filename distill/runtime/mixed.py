"""Spares a training pass in bf16 the casts and the small operators that autocast and transformers' norms repeat."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

_NORMS = LlamaRMSNorm, Qwen3RMSNorm
_LEAST_BUCKET = 16
_BUCKETS = 32  # The numbers of rows, between two powers of two, that a CPU multiplies.


class RoundedOnce:
    """Applies linear layers in bf16 for one pass, and rounds only once what autocast would round at every call."""

    def __init__(self, round_rows: Callable[[Tensor], Tensor] = Tensor.bfloat16) -> None:
        """`round_rows` rounds an input [rows, width], and may add rows at its end."""
        self._round_rows = round_rows
        self._weights: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}  # Rounded, and the gradient so far.
        self._input: Tensor | None = None  # Queries, keys and values read the same input, as do both gates.

    def forwards(self, module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        """Return a `forward` for each of the module's linear layers."""
        return {layer: functools.partial(self, layer) for layer in module.modules() if type(layer) is nn.Linear}

    def __call__(self, layer: nn.Linear, x: Tensor) -> Tensor:
        return self.linear(x, layer.weight, layer.bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `F.linear`."""
        if not torch.is_grad_enabled():  # What is rounded here would pass no gradient back in a later call.
            return F.linear(x, weight, bias)
        rows = x.shape[:-1].numel()
        if x is not self._input:
            self._rounded = self._round_rows(x.reshape(rows, -1))
            self._input = x
        if weight not in self._weights:
            total: list[Tensor] = []
            self._weights[weight] = _RoundedWeight.apply(weight, total), total
        bias = None if bias is None else bias.bfloat16()
        y = _SummingProduct.apply(self._rounded, *self._weights[weight], bias)
        return (y if len(y) == rows else y[:rows]).view(*x.shape[:-1], -1)


class _RoundedWeight(torch.autograd.Function):
    """Rounds a weight. Its gradient is what the `_SummingProduct`s that use it have left in the list `total`."""

    @staticmethod
    def forward(context: Any, weight: Tensor, total: list[Tensor]) -> Tensor:
        context.total = total
        context.set_materialize_grads(False)
        return weight.bfloat16()

    @staticmethod
    def backward(context: Any, _: None) -> tuple[Tensor, None]:
        return context.total.pop(), None


class _SummingProduct(torch.autograd.Function):
    """Applies a `_RoundedWeight`. Each depth adds to its gradient within the product, and not in another pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, total: list[Tensor], bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.total = total
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, Tensor | None]:
        x, weight = context.saved_tensors
        if context.total:
            torch.addmm(context.total[0], gradient.T, x, out=context.total[0])
        elif x is not None:
            context.total.append(gradient.T @ x)
        needs_x, *_, needs_bias = context.needs_input_grad
        return gradient @ weight if needs_x else None, None, None, gradient.sum(0) if needs_bias else None


def cpu_forwards(module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return what replaces the `forward` of a module's linear layers and norms in one pass in bf16 on a CPU."""
    norms = {part: functools.partial(_rounded_norm, part) for part in module.modules() if type(part) in _NORMS}
    return {**RoundedOnce(padded_rows).forwards(module), **norms}


def padded_rows(x: Tensor) -> Tensor:
    """Round x [rows, width] to bf16, and add a few rows of zeros so that the number of rows is a round one.

    oneDNN compiles a kernel for each new shape, and every micro-batch has another number of rows.
    """
    return _PaddedRows.apply(x)


class _PaddedRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.rows = len(x)
        bucket = max(_LEAST_BUCKET, (1 << len(x).bit_length()) // _BUCKETS // 2)
        if not len(x) % bucket:
            return x.bfloat16()
        padded = x.new_empty(len(x) + -len(x) % bucket, x.shape[1], dtype=torch.bfloat16)
        padded[: len(x)] = x
        padded[len(x) :] = 0
        return padded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient[: context.rows]


def _rounded_norm(norm: Any, x: Tensor) -> Tensor:
    return _RoundedNorm.apply(x.bfloat16(), norm.weight, norm.variance_epsilon)


class _RoundedNorm(torch.autograd.Function):
    """Applies an RMS norm in bf16. A CPU has no fused one, and autograd would take three times the passes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square()
        scale = (squares / len(weight) + epsilon).rsqrt().bfloat16()
        unit = x * scale
        weight = weight.bfloat16()
        context.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        unit, scale, weight = context.saved_tensors
        needs_x, needs_weight, _ = context.needs_input_grad
        products = (gradient * unit).reshape(-1, len(weight))
        x_gradient = None
        if needs_x:
            along = (products * weight).sum(-1).view_as(scale) / len(weight)
            x_gradient = (gradient * weight).addcmul_(unit, along, value=-1).mul_(scale)
        return x_gradient, products.sum(0) if needs_weight else None, None


def gpu_forwards(module: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return what replaces the `forward` of a module's linear layers, norms and experts in one pass in bf16."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {**RoundedOnce().forwards(module)}
    for part in module.modules():
        if type(part) in _NORMS:
            forwards[part] = functools.partial(_fused_norm, part)
        elif hasattr(part, "has_gate"):  # transformers marks its experts so.
            forwards[part] = _rounded_experts(part)
    return forwards


def _rounded_experts(experts: nn.Module) -> Callable[..., Tensor]:
    """Run experts on rounded weights. Their grouped product ignores autocast, and in fp32 it waits for the device."""
    rounded = {name: weight.bfloat16() for name, weight in experts.named_parameters(recurse=False)}

    def forward(*inputs: Any, **options: Any) -> Tensor:
        vars(experts).update(rounded)  # An instance's attributes hide its parameters.
        try:
            return type(experts).forward(experts, *inputs, **options)
        finally:
            for name in rounded:
                del vars(experts)[name]

    return forward


def _fused_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.variance_epsilon)
