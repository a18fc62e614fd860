"""Multiplies matrices in int16, for training on a CPU with AVX2 and no fast bf16. int16.cpp explains the rounding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.runtime.cpu import compiled
from distill.runtime.cpu.compiled import PANEL


class Rounded:
    """Holds an fp32 matrix [rows, inputs] in int16, packed for the kernel, with a scale for each row."""

    def __init__(self, matrix: Tensor) -> None:
        if matrix.dtype != torch.float32 or not matrix.is_cpu:  # The kernel reads raw memory.
            raise TypeError(f"expected an fp32 matrix on the CPU, got {matrix.dtype} on {matrix.device}")
        self.rows, self.inputs = matrix.shape
        matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
        transposed = matrix.stride(1) != 1
        count = -(-self.rows // PANEL)
        self.panels = matrix.new_empty(count, (self.inputs + 1) // 2, PANEL, 2, dtype=torch.int16)
        self.scales = matrix.new_empty(count, PANEL)
        stride = matrix.stride(1 if transposed else 0)
        compiled.require_library().pack_int16(
            matrix.data_ptr(),
            self.rows,
            self.inputs,
            stride,
            transposed,
            self.panels.data_ptr(),
            self.scales.data_ptr(),
            torch.get_num_threads(),
        )

    def times(self, other: "Rounded") -> Tensor:
        """Return this matrix times the transpose of `other`, in fp32."""
        if self.inputs != other.inputs:
            raise TypeError(f"expected rows of {other.inputs}, got {self.inputs}")
        y = self.scales.new_empty(self.rows, other.rows)
        matrix = compiled.Matrix(
            panels=other.panels.data_ptr(), inputs=other.inputs, outputs=other.rows, scales=other.scales.data_ptr()
        )
        compiled.require_library().multiply_int16(
            matrix,
            self.panels.data_ptr(),
            self.scales.data_ptr(),
            None,
            y.data_ptr(),
            self.rows,
            torch.get_num_threads(),
        )
        return y


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return Rounded(a).times(Rounded(b.T))


def addmm(base: Tensor, a: Tensor, b: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    product = Rounded(a)
    product.scales *= alpha
    return product.times(Rounded(b.T)).add_(base, alpha=beta)


class Int16Linear:
    """Applies a linear layer, and computes its gradients, in int16. The weight must not change while this is in use."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._rounded = functools.cache(lambda transposed: Rounded(layer.weight.T if transposed else layer.weight))

    def __call__(self, x: Tensor) -> Tensor:
        layer = self._layer
        if torch.compiler.is_compiling():  # It cannot trace the kernel.
            return F.linear(x, layer.weight, layer.bias)
        y = _Int16Product.apply(x.reshape(-1, x.shape[-1]), layer.weight, self._rounded).unflatten(0, x.shape[:-1])
        return y if layer.bias is None else y + layer.bias


def int16_forwards(module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a `forward` in int16 for each of the module's linear layers. They serve until its weights change."""
    return {layer: Int16Linear(layer) for layer in module.modules() if type(layer) is nn.Linear}


class _Int16Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, rounded: Callable[[bool], Rounded]) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None)
        context.rounded = rounded
        return Rounded(x).times(rounded(False))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x,) = context.saved_tensors
        needs_x, needs_weight, _ = context.needs_input_grad
        x_gradient = Rounded(gradient).times(context.rounded(True)) if needs_x else None
        weight_gradient = matmul(gradient.T, x) if needs_weight else None
        return x_gradient, weight_gradient, None
