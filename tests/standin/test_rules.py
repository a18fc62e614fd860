"""The stand-in refuses what CUDA refuses, allows what it allows, and counts what waits."""

import copy

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.gpu


def captured(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, call()


def grouped(x, dtype):
    rows = x.new_ones(8, 8, dtype=dtype)
    return F.grouped_mm(rows, rows[None], offs=x.new_full((1,), 8, dtype=torch.int32))


REFUSED = {
    "a sum across devices": lambda x, host, index: x + host,
    "a product across devices": lambda x, host, index: x @ host,
    "a list across devices": lambda x, host, index: torch.cat([x, host]),
    "numpy": lambda x, host, index: x.numpy(),
    "the device's index into the host": lambda x, host, index: host[index],
    "the host's index in index_select": lambda x, host, index: x.index_select(0, index.cpu()),
    "writing to the host": lambda x, host, index: host.add_(x.sum()),
    "the host's values by index": lambda x, host, index: x.__setitem__(index, host[:2]),
    "a wait in a graph": lambda x, host, index: captured(lambda: x.sum().item()),
    "the host's generator": lambda x, host, index: torch.rand(2, device="cuda", generator=torch.Generator()),
}
WAITING = {
    "tolist": lambda x, host, index: x.tolist(),
    "to the host": lambda x, host, index: x.cpu(),
    "to the device": lambda x, host, index: host.cuda(),
    "from a list": lambda x, host, index: torch.tensor([1], device="cuda"),
    "nonzero": lambda x, host, index: x.nonzero(),
    "a mask": lambda x, host, index: x[x > 0],
    "a truth value": lambda x, host, index: bool(x.sum()),
    "a list as index": lambda x, host, index: x[[0, 1]],
    "a grouped product in fp32": lambda x, host, index: grouped(x, torch.float32),
}
FREE = {
    "the host's scalar": lambda x, host, index: x + torch.tensor(2.0),
    "the device's index": lambda x, host, index: x[index],
    "a pinned copy": lambda x, host, index: host.pin_memory().to("cuda", non_blocking=True),
    "deepcopy": lambda x, host, index: copy.deepcopy(x),
    "the device's generator": lambda x, host, index: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
    "a grouped product in bf16": lambda x, host, index: grouped(x, torch.bfloat16),
}


@pytest.fixture
def tensors():
    return torch.randn(3, 3, device="cuda"), torch.randn(3, 3), torch.tensor([0, 1], device="cuda")


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(tensors, name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|capturing"):
        REFUSED[name](*tensors)


@pytest.mark.parametrize("name", WAITING | FREE)
def test_it_counts_a_wait_where_cuda_waits(ledger, tensors, name):
    with ledger.counting() as counts:
        (WAITING | FREE)[name](*tensors)
    assert counts["waits"] == (1 if name in WAITING else 0)


def test_it_keeps_an_error_that_the_caller_swallows(ledger, tensors):
    with pytest.raises(RuntimeError):
        REFUSED["a sum across devices"](*tensors)
    (error,) = ledger.errors
    assert "tests/standin/test_rules.py:" in error


def test_autocast_and_autograd_follow_cudas_rules(tensors):
    x = tensors[0]
    weight = x.clone().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        y = weight @ weight
        assert (y.dtype, y.softmax(-1).dtype, y.sum().dtype) == (torch.bfloat16, torch.float32, torch.float32)
    (weight * weight).sum().backward()
    assert weight.grad.is_cuda
    assert torch.equal(weight.grad, 2 * x)


def test_a_graph_replays_on_fixed_memory_without_launches(ledger, tensors):
    x = tensors[0]
    graph, y = captured(lambda: x * 2 + 1)
    x.fill_(3)
    with ledger.counting() as counts:
        graph.replay()
    assert counts == {"replays": 1, "graphed": 2}
    assert y.cpu().eq(7).all()


def test_memory_is_counted_until_it_is_freed():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = torch.ones(1000, device="cuda") * 2
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 2 * kept.nbytes
