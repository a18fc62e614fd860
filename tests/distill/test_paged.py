"""Replies in a cache of pages, and in caches of transformers' that take new rows, against those in plain rows."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from distill import Sampling
from distill.runtime import KVCache, Layer, PagedCache, masked_attention
from distill.runtime.attention import causal_mask
from distill.runtime.device import Runtime
from distill.runtime.graphs import Graphs
from distill.targets import ReplyWriter, stored_form
from tests import architectures, tiny

CPU = Runtime.choose("cpu", kernels="stock")
SAMPLINGS = pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(1.0)], ids=["greedy", "sampled"])


class Attention:
    """A model that only attends, on [rows, width, heads, dim]. It notes how many pages each pass reads."""

    def __init__(self, layer):
        self.layer = layer
        self.read = []

    def forward(self, step, *tensors):
        queries, keys, values = (each.transpose(1, 2) for each in tensors)
        self.read.append(len(step.write(0, keys, values)[0]))
        return (step.attend(self.layer, queries, keys, values).transpose(1, 2),)


def assert_same(written, expected):
    assert written.keys() == expected.keys()
    assert_close([written[document] for document in expected], list(expected.values()), atol=0.05, rtol=0.02)


def record_passes(monkeypatch, target):
    """Return a list that gains the rows and the width of each pass."""
    shapes = []
    forward = target.forward

    def recorded(cache, tokens, *given, **named):
        shapes.append(tuple(tokens.shape))
        return forward(cache, tokens, *given, **named)

    monkeypatch.setattr(target, "forward", recorded)
    return shapes


@pytest.mark.parametrize(
    ("settings", "dim", "value_dim"),
    [
        ({}, 16, 16),
        ({"window": 5}, 16, 16),
        ({"chunk": 6}, 16, 16),
        ({"sinks": torch.arange(4.0)}, 16, 16),
        ({"softcap": 2.0}, 16, 16),
        ({}, 12, 8),
    ],
)
def test_a_step_over_scattered_pages_attends_as_over_whole_rows(settings, dim, value_dim):
    torch.manual_seed(0)
    layer = Layer(0, scale=0.3, **settings)
    lengths = [30, 2, 17]
    inputs = [torch.randn(3, 30, heads, size) for heads, size in ((4, dim), (2, dim), (2, value_dim))]
    queries, keys, values = (each.transpose(1, 2) for each in inputs)
    mask = causal_mask(torch.arange(30).expand(3, -1), 30, layer.window, chunk=layer.chunk)
    expected = masked_attention(layer, queries, keys, values=values, mask=mask).transpose(1, 2)

    attend = Attention(layer).forward
    cache = PagedCache(CPU, rows=4, pages=40, page=8)
    cache.hold(3, 200)  # Given back below, it leaves the rows' pages at the far end of the pool.
    for size in range(1, 31):
        for row, length in enumerate(lengths):
            cache.hold(row, min(size, length))
    (prefilled,) = cache.run(attend, *(each[:, :-1] for each in inputs), start=[0] * 3)
    cache.hold(3, 0)
    last = [length - 1 for length in lengths]
    idle = [0, 1, 2, 0], [*last, 0]
    (stepped,) = cache.run(attend, *(each[idle][:, None] for each in inputs), start=idle[1])

    assert_close(prefilled[0], expected[0, :-1])
    assert_close(stepped[:3, 0], expected[range(3), last])
    assert stepped.isfinite().all()


def test_a_step_reads_the_pages_in_use_and_not_the_longest_row_for_each():
    cache = PagedCache(CPU, rows=9, pages=159, page=8)
    lengths = [800, *[8] * 8]
    model = Attention(Layer(0, None))
    for row, length in enumerate(lengths):
        assert cache.hold(row, length)
    assert not cache.hold(1, 500)
    cache.run(model.forward, *torch.ones(3, 9, 1, 1, 8), start=[length - 1 for length in lengths])
    cache.move_row(8, 0, 8)
    cache.run(model.forward, *torch.ones(3, 8, 1, 1, 8), start=[7] * 8)
    assert model.read == [110, 10]
    assert cache.spare_tokens == (159 - 8) * 8


@SAMPLINGS
def test_scarce_pages_serve_more_rows_than_whole_ones_and_give_the_same_replies(model, monkeypatch, sampling):
    target = tiny.load_target(model, "stock", stops=True)
    writer = ReplyWriter(target, sampling, 48, taps=(1,))
    prompts = tiny.prompts(16)
    expected = dict(writer.write(prompts))
    monkeypatch.setattr(target, "rows_that_fit", lambda capacity: 160 // capacity)  # Two rows of the longest reply.
    passes = record_passes(monkeypatch, target)

    assert_same(dict(replace(writer, page=8).write(prompts)), expected)
    assert max(rows for rows, width in passes if width == 1) >= 6
    assert max(width for _, width in passes) > max(map(len, prompts))  # A reply was set aside, and read anew.


@pytest.mark.parametrize("tokens", [1, 100, 9999])
def test_turns_copy_their_history_and_follow_on_in_any_number_of_pages(model, monkeypatch, tokens):
    target = tiny.load_target(model, "stock")
    trunks = [(*prompt, *range(10, 30)) for prompt in tiny.prompts(2)]
    turns = {trunk[:length]: trunk for trunk in trunks for length in (14, 19, len(trunk))}

    def follow(document):
        return (*document.prompt, *document.reply, 9) if document.prompt in trunks else None

    prompts = [*turns, *tiny.prompts(3, seed=1)]
    writer = ReplyWriter(target, tiny.GREEDY, 10, trunks=turns, follow=follow, longest=44, page=8)
    monkeypatch.setattr(target, "rows_that_fit", lambda capacity: 99 if capacity > 8 else max(1, tokens // 8))
    written = dict(writer.write(prompts))

    assert len(written) == len(prompts) + 2
    assert written == dict(ReplyWriter(target, tiny.GREEDY, 10).write([document.prompt for document in written]))


def test_top_k_among_few_candidates_draws_what_the_whole_vocabulary_gives(tmp_path, monkeypatch):
    sampling = Sampling(1.0, top_k=5, top_p=0.9)
    writer = ReplyWriter(tiny.load_target(tiny.save_model(tmp_path, tokens=512)), sampling, 8)
    assert sampling.candidates(torch.zeros(1, 512)) is not None
    written = dict(writer.write(tiny.prompts(4)))
    monkeypatch.setattr(Sampling, "candidates", lambda *_: None)
    assert written == dict(writer.write(tiny.prompts(4)))


def test_the_cpu_keeps_whole_rows_for_its_own_kernels(target, monkeypatch):
    kinds = set()
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda cache, *a, **k: kinds.add(type(cache)) or forward(cache, *a, **k))
    list(ReplyWriter(target, tiny.GREEDY, 2).write(tiny.prompts(2)))
    assert kinds == {KVCache}


_QUICK = "qwen3_5_text", "gemma4_text"
_NOT_JOINED = "glm_moe_dsa", "deepseek_v4", "llama4_text", "bloom", "mamba2"
_KINDS = architectures.CURRENT | architectures.OTHERS | {"chunked": {}}


@pytest.mark.parametrize("kind", [k if k in _QUICK else pytest.param(k, marks=pytest.mark.slow) for k in _KINDS])
def test_new_prompts_join_a_wave_where_its_cache_allows_and_get_the_same_replies(tmp_path, monkeypatch, kind):
    settings = {"kind": "llama4_text", "attn_temperature_tuning": False} if kind == "chunked" else {"kind": kind}
    target = tiny.load_target(architectures.save(tmp_path, head=False, **settings), general=True)
    target.stop_tokens = frozenset(range(3, 10))
    prompts = tiny.prompts(9)
    writer = ReplyWriter(target, Sampling(1.0), 14, taps=(1,), batch_size=3)
    expected = dict(replace(writer, batch_size=1).write(prompts))
    passes = record_passes(monkeypatch, target)

    assert_same(dict(writer.write(prompts)), expected)
    rows = [rows for rows, _ in passes]
    assert len({len(document.reply) for document in expected}) > 2
    assert (rows == sorted(rows, reverse=True)) == (kind not in _NOT_JOINED)  # Full until no prompt waits.


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gpu_writes_in_pages_with_graphs_and_gives_the_features_of_one_pass(model, monkeypatch, precision):
    target = tiny.load_target(model, device="cuda", precision=precision)
    target.stop_tokens = frozenset([7, 11])
    monkeypatch.setattr(target, "rows_that_fit", lambda capacity: 1500 // capacity)
    prompts = [(*prompt, *[9] * 55 * (index % 5)) for index, prompt in enumerate(tiny.prompts(12))]
    recordings = Graphs.recordings

    written = dict(ReplyWriter(target, Sampling(1.0), 20, taps=(1,)).write(prompts))

    assert Graphs.recordings > recordings
    assert sorted(document.prompt for document in written) == sorted(prompts)
    for document, features in written.items():
        expected = stored_form(target.prefill(target.new_cache(), document.tokens, (1,)))[0].float()
        assert (features - expected).norm() / expected.norm() < (0.002 if precision == "fp32" else 0.05)


@pytest.mark.gpu
def test_a_shape_that_waits_for_the_gpu_leaves_the_others_their_graphs():
    graphs = Graphs()
    calls = []

    def double(x):
        calls.append(len(x))
        return (x * (x[0].item() if len(x) > 1 else 2),)

    for _ in range(2):
        calls.clear()
        for size in (2, 1):
            assert graphs.run(size, double, torch.full((size,), 2.0, device="cuda"))[0].tolist() == [4.0] * size
    assert calls == [2]
