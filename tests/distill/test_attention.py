"""The kernels of masked and unrolled attention, and a pass's linear layers and norms, against their plain forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from distill import Batch, Document
from distill.runtime import ChainAttention, JoinedInputs, Layer, UnrolledAttention, masked_attention
from distill.runtime.attention import MANY_KEYS
from distill.runtime.mixed import gpu_forwards
from train.distributed import replace_forwards

LAYER = Layer(0, None)


def unrolled_inputs(lengths, slots):
    batch = Batch.pack([Document((1,) * prompt, (2,) * reply) for prompt, reply in lengths], torch.device("cpu"))
    rows = slots * len(batch.anchors)
    sizes = [(4, rows), *[(2, len(batch.tokens)), (2, rows)] * 2]
    return batch, [torch.randn(1, heads, length, 16) for heads, length in sizes]


@pytest.mark.parametrize("long", [2048, 12])
def test_runs_that_share_a_call_give_the_result_and_gradients_of_one_mask(long, monkeypatch):
    monkeypatch.setattr("distill.runtime.unrolled.QUERIES", 8)
    monkeypatch.setattr("distill.runtime.unrolled.LONG", long)
    batch, inputs = unrolled_inputs([(3, 7), (90, 12), (1, 2), (5, 6)], slots=2)
    q, k, own_k, v, own_v = (x.requires_grad_() for x in inputs)
    anchors = batch.anchors.repeat_interleave(2)[:, None]
    rows = torch.arange(len(batch.tokens))
    mask = torch.cat([(rows < anchors) & (rows >= anchors - batch.positions[anchors]), anchors == anchors.T], 1)
    expected = F.scaled_dot_product_attention(
        q, torch.cat([k, own_k], 2), torch.cat([v, own_v], 2), attn_mask=mask, enable_gqa=True
    )
    runs = []
    real = F.scaled_dot_product_attention
    monkeypatch.setattr(F, real.__name__, lambda *own, **named: runs.append(len(own[0])) or real(*own, **named))

    found = UnrolledAttention(batch, slots=2, extras=1)(LAYER, q, [k, own_k], [v, own_v])

    assert 1 < len(runs) < sum(runs) == 8
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (found, expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("long", "kept"), [(2048, 768), (2048, 0), (12, 768)])
def test_a_cpus_attention_in_bf16_gives_the_result_and_gradients_of_fp32(long, kept, monkeypatch):
    monkeypatch.setattr("distill.runtime.unrolled.LONG", long)
    monkeypatch.setattr("distill.runtime.scored.KEPT_KEYS", kept)
    torch.manual_seed(0)
    batch, inputs = unrolled_inputs([(3, 7), (90, 80), (1, 2), (5, 6)], slots=2)
    inputs = [x.requires_grad_() for x in inputs]

    def results(dtype):
        q, k, own_k, v, own_v = (x.to(dtype) for x in inputs)
        y = UnrolledAttention(batch, slots=2, extras=1)(LAYER, q, [k, own_k], [v, own_v]).float()
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    exact = results(torch.float32)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    for found, expected in zip(results(torch.bfloat16), exact, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("long", "window"), [(2048, None), (2048, 500), (2048, 3), (12, None)])
def test_a_chains_own_keys_apart_from_the_context_give_what_one_softmax_does(long, window, monkeypatch):
    monkeypatch.setattr("distill.runtime.unrolled.LONG", long)
    torch.manual_seed(0)
    batch, (q, k, own_k, v, own_v) = unrolled_inputs([(3, 7), (21, 13), (1, 2), (5, 6)], slots=1)
    inputs = [x.requires_grad_() for x in (q, k, v, *(torch.randn(3, *x.shape) for x in (own_k, own_v)))]

    def results(dtype):
        q, k, v, own_k, own_v = (x.to(dtype) for x in inputs)
        attend = ChainAttention(batch, window=window)
        y = torch.stack([attend(LAYER, q, [k, *own_k[:d]], [v, *own_v[:d]]) for d in range(4)]).float()
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    for found, expected in zip(results(torch.bfloat16), results(torch.float32), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_multiplying_each_distinct_token_once_gives_the_outputs_and_gradients_of_the_joined_input():
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(16, 24), nn.Linear(16, 8, bias=False)])
    embedding = nn.Embedding(50, 8)
    tokens = 7 * torch.randint(6, (40,))
    states = torch.randn(2, 30, 8, requires_grad=True)
    embedded = []
    embedding.register_forward_hook(lambda _, inputs, output: embedded.append(len(output)))

    def results(rounds):
        with torch.autocast("cpu", torch.bfloat16, enabled=rounds):
            join = JoinedInputs(layers, embedding, tokens)
            y = torch.cat([join(tokens[d : d + 30], states[d])(layer) for d in (0, 1) for layer in layers], 1).float()
        return y, *torch.autograd.grad(y.square().sum(), [states, embedding.weight, *layers.parameters()])

    for found, expected in zip(results(True), results(False), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()
    assert embedded == [6, 30, 30, 30, 30]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gets_whole_blocks_and_is_left_out_where_nothing_trains(monkeypatch):
    lengths = []
    real = flex_attention.flex_attention
    monkeypatch.setattr(
        flex_attention,
        "flex_attention",
        lambda q, k, v, **named: lengths.append((q.shape[2], k.shape[2])) or real(q, k, v, **named),
    )
    for size, trains in [((3, 4), True), ((200, 150), True), ((3, 4), False)]:
        batch, (q, k, own_k, v, own_v) = unrolled_inputs([size], slots=2)
        with torch.set_grad_enabled(trains):
            rules = [UnrolledAttention(batch, slots=2, extras=1, kernel=name, causal=True) for name in ("sdpa", "flex")]
            assert_close(*(rule(LAYER, q, [k, own_k], [v, own_v]) for rule in rules), atol=1e-5, rtol=0)
    assert lengths == [(256, 384), (384, 768)]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "length", "is_fused"), [(1, MANY_KEYS, False), (1, 4099, False), (9, 4096, True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_few_queries_over_many_keys_avoid_the_masked_kernel(rows, length, is_fused, dtype, monkeypatch):
    queries = torch.randn(rows, 4, 3, 16).to(dtype)
    keys, values = torch.randn(2, rows, 2, length, 16).to(dtype)
    keys[..., 0] = (
        300  # As a key's bias does, this adds to all scores more than bf16 can hold beside their differences.
    )
    mask = torch.rand(rows, 3, length) < 0.01
    expected = masked_attention(LAYER, queries.float(), keys.float(), values=values.float(), mask=mask)
    calls = []
    real = F.scaled_dot_product_attention
    monkeypatch.setattr(F, real.__name__, lambda *own, **named: calls.append(None) or real(*own, **named))
    found = masked_attention(LAYER, queries.cuda(), keys.cuda(), values=values.cuda(), mask=mask.cuda())
    assert (bool(calls), found.dtype) == (is_fused, dtype)
    assert_close(found.cpu().float(), expected, atol=1e-4 if dtype == torch.float32 else 2e-2, rtol=0)


def test_a_gpus_linear_layers_and_norms_give_the_gradients_of_autocast():
    torch.manual_seed(0)
    layers = nn.Sequential(LlamaRMSNorm(16), nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 16))
    layers[3].requires_grad_(False)
    x = torch.randn(2, 5, 16, requires_grad=True)
    inputs = [x, *(parameter for parameter in layers.parameters() if parameter.requires_grad)]

    def gradients():
        """Use each layer at two depths, and differentiate twice, as the chunks of a pass do."""
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                layers(x)
            torch.clear_autocast_cache()
            return [torch.autograd.grad(layers(layers(own).float()).float().square().sum(), inputs) for own in (x, -x)]

    expected = gradients()
    with replace_forwards(gpu_forwards(layers)):
        found = gradients()
    for ours, theirs in zip(sum(found, ()), sum(expected, ()), strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
