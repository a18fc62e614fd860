"""Matrix products in int16 against those in fp64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from distill import UserError
from distill.runtime import Runtime
from distill.runtime.cpu import int16
from distill.runtime.cpu.packed import CompiledLinear
from tests import tiny

pytestmark = pytest.mark.skipif(not tiny.HAS_INT16, reason="needs AVX2")
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "a slice": lambda x: F.pad(x, (3, 2), value=1e9)[:, 3:-2],
    "scattered": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def worst_error(a, b):
    """Relative to the lengths of the row and the column."""
    lengths = a.double().norm(dim=1)[:, None] * b.double().norm(dim=0)
    return ((int16.matmul(a, b) - a.double() @ b.double()).abs() / lengths).max()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (3, 7, 5), (16, 32, 16), (141, 801, 137)])
def test_rows_of_any_size_and_layout_keep_their_precision(layout, rows, inputs, outputs):
    a = torch.randn(rows, inputs) * torch.logspace(-9, 9, rows)[:, None]
    assert worst_error(layout(a), layout(torch.randn(outputs, inputs)).T) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_no_element_and_no_sum_overflows(layout):
    x = torch.cat([torch.ones(1, 4096), -torch.ones(1, 4096), torch.eye(2, 4096), -torch.eye(2, 4096)])
    assert worst_error(layout(x), layout(x).T) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_zeros_stay_zeros_and_a_diverged_row_stays_not_finite(layout):
    x = torch.randn(4, 20)
    x[0] = 0
    x[1, 3] = torch.nan
    x[2, 5] = torch.inf
    y = int16.matmul(layout(x), torch.randn(20, 6))
    assert not y[0].any()
    assert y.isfinite().sum(1).tolist() == [6, 0, 0, 6]


def test_a_product_over_no_inputs_is_zero():
    assert torch.equal(int16.matmul(torch.ones(0, 20).T, torch.ones(0, 5)), torch.zeros(20, 5))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_layers_outputs_and_gradients_follow_autograds(is_frozen):
    layer = nn.Linear(40, 27)
    x = torch.randn(3, 7, 40, requires_grad=True)
    layer.weight.requires_grad_(not is_frozen)

    def results(apply):
        y = apply(x)
        return y, *torch.autograd.grad(y.square().mean(), [x, *(p for p in layer.parameters() if p.requires_grad)])

    for ours, exact in zip(results(int16.Int16Linear(layer)), results(layer), strict=True):
        assert 0 < (ours - exact).norm() / exact.norm() < 1e-3


def test_a_gated_layer_with_biases_follows_stock():
    gate = nn.Linear(33, 43)
    up = nn.Linear(33, 43)
    x = torch.randn(9, 33)
    assert_close(CompiledLinear(gate, up, gated=True).rounded("int16")(x), F.silu(gate(x)) * up(x), atol=1e-3, rtol=0)


def test_a_compiled_caller_is_one_graph():
    layer = nn.Linear(8, 4)
    x = torch.randn(3, 8)
    apply = int16.Int16Linear(layer)
    assert torch.equal(torch.compile(lambda x: apply(x) + 1, backend="eager", fullgraph=True)(x), layer(x) + 1)


def test_the_default_dtype_does_not_size_the_kernels_buffers():
    x = torch.randn(5, 20)
    expected = int16.matmul(x, x.T)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(int16.matmul(x, x.T), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_target_that_fell_back_to_stock_kernels_is_not_called_rounded():
    runtime = Runtime.choose("cpu", training_precision="int16")
    assert (runtime.rounded_products, replace(runtime, kernels="stock").rounded_products) == ("int16", None)


def test_what_the_kernel_cannot_read_is_refused():
    with pytest.raises(TypeError, match="fp32"):
        int16.matmul(torch.ones(2, 2).double(), torch.ones(2, 2))
    with pytest.raises(TypeError, match="rows of 3"):
        int16.matmul(torch.ones(2, 2), torch.ones(3, 2))
    with pytest.raises(UserError, match="kernels=native and a CPU with AVX2"):
        Runtime.choose("cpu", kernels="stock", training_precision="int16")
