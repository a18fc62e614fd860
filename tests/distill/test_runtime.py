"""Every fast path against the plain one."""

import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from distill.drafters.eagle3 import Eagle3Recipe
from distill.errors import UserError
from distill.runtime import cache, device
from distill.runtime.cache import KVCache
from distill.runtime.cpu import compiled, int16, matmul, onednn
from distill.runtime.cpu.fused import FusedLayer
from distill.runtime.cpu.onednn import OneDnnLinear
from distill.runtime.cpu.packed import CompiledLinear
from distill.runtime.device import Runtime
from tests import jobs, tiny


@pytest.mark.parametrize("kind", [pytest.param(CompiledLinear, marks=pytest.mark.compiler), OneDnnLinear])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 133, 300])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(32, 48, False), (401, 37, True), (7, 1, True)])
def test_packed_linear_equals_stock(kind, rows, inputs, outputs, bias):
    layer = nn.Linear(inputs, outputs, bias)
    x = torch.randn(inputs, rows).T
    assert_close(kind(layer)(x), layer(x), atol=2e-5, rtol=1e-5)


@pytest.mark.compiler
def test_compiled_gated_linear_equals_stock_over_a_wide_range():
    gate = nn.Linear(24, 43)
    up = nn.Linear(24, 43)
    x = torch.randn(9, 24) * torch.logspace(-2, 2.5, 9)[:, None]
    assert_close(CompiledLinear(gate, up, gated=True)(x), F.silu(gate(x)) * up(x), atol=1e-4, rtol=2e-4)


@pytest.mark.compiler
@pytest.mark.parametrize("x", [torch.ones(2, 9), torch.ones(2, 8, dtype=torch.bfloat16)])
def test_compiled_linear_refuses_what_it_would_misread(x):
    with pytest.raises(TypeError):
        CompiledLinear(nn.Linear(8, 8))(x)


@pytest.mark.compiler
def test_compiled_kernels_fall_back_in_turn(monkeypatch, tmp_path, caplog):
    assert Runtime.choose("cpu").kernels == "native"
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setattr(compiled, "library", compiled.library.__wrapped__)
    assert Runtime.choose("cpu").kernels == "onednn"
    assert "did not build" in caplog.text

    class NoOperators:
        pass

    monkeypatch.setattr(torch.ops, "mkldnn", NoOperators())
    monkeypatch.setattr(device, "has_onednn", onednn.has_onednn.__wrapped__)
    assert Runtime.choose("cpu").kernels == "stock"
    with pytest.raises(UserError, match="kernels=onednn cannot run"):
        Runtime.choose("cpu", kernels="onednn")


@pytest.mark.compiler
def test_the_target_runs_on_compiled_layers(target):
    assert all(isinstance(layer, FusedLayer) for layer in target.decoder.layers)


@pytest.mark.parametrize("kernels", [pytest.param("native", marks=pytest.mark.compiler), "onednn", "stock"])
@pytest.mark.parametrize("head_dim", [16, 80, 24])
def test_cached_passes_equal_one_stock_pass(tmp_path, monkeypatch, kernels, head_dim):
    """Across a pass that is cut in pieces, a rollback, and a cache that has to grow."""
    monkeypatch.setattr("distill.runtime.attention.PASS_WIDTH", 100)
    target = tiny.load_target(tiny.save_model(tmp_path, head_dim=head_dim), kernels)
    tokens = torch.randint(3, 64, (1, 270))
    kv = KVCache(target.runtime)
    expected = target.pretrained.load(torch.float32)(tokens, output_hidden_states=True)

    first = target.forward(kv, tokens[:, :250], [0], (0, 2))
    target.forward(kv, tokens[:, :5], [250])
    second = target.forward(kv, tokens[:, 250:], [250], (0, 2))

    taps, final = (torch.cat(parts, 1) for parts in zip(first, second, strict=True))
    assert_close(target.logits(final), expected.logits, atol=2e-4, rtol=1e-4)
    assert_close(taps, torch.cat([expected.hidden_states[0], expected.hidden_states[2]], -1), atol=2e-4, rtol=1e-4)


@pytest.mark.compiler
def test_a_pass_that_only_stores_fills_the_cache_alike_and_skips_the_rest(target, tmp_path):
    draft = tiny.reloaded(tiny.trainer(target, Eagle3Recipe()).drafter, tmp_path, target)
    inputs = torch.arange(20)[None], torch.randn(1, 20, 96)
    whole = KVCache(target.runtime)
    short = KVCache(target.runtime)
    (hidden,) = whole.run(draft.from_taps, *inputs, start=[0])
    (void,) = short.run(draft.from_taps, *inputs, start=[0], only_stores=True)
    assert_close(short.layers, whole.layers, rtol=0, atol=0)
    assert not torch.allclose(void, hidden)


def test_a_pass_outside_the_cache_is_refused(target):
    with pytest.raises(ValueError, match="do not fit"):
        target.forward(KVCache(target.runtime, rows=2), torch.ones(2, 1, dtype=torch.long), [0, 0], row=1)


def test_caches_are_reused_but_never_shared(target):
    class Owner:
        pass

    pool = cache.CachePool(target.runtime)
    first = Owner()
    second = Owner()
    lent = pool.lend(first)
    assert pool.lend(second) is not lent
    del first
    assert pool.lend(second) is lent


@pytest.mark.compiler
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 64), (4, 2, 16), (2, 2, 64)])
def test_compiled_attention_over_a_long_context_equals_stock_at_any_width(tmp_path, heads, kv_heads, head_dim):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "hidden_size": 48}
    target = tiny.load_target(tiny.save_model(tmp_path, **sizes))
    tokens = torch.randint(3, 64, (1, 531))
    assert target.runtime.kernels == "native"
    whole = target.forward(kv := KVCache(target.runtime), tokens, [0]).final
    assert_close(target.logits(whole), target.pretrained.load(torch.float32)(tokens).logits, atol=2e-4, rtol=1e-4)
    assert_close(target.forward(kv, tokens[:, -1:], [530]).final, whole[:, -1:])


needs_bf16 = pytest.mark.skipif(not Runtime.choose("cpu").has_bf16_kernels, reason="needs AVX-512 BF16")


@needs_bf16
@pytest.mark.parametrize("rows", [1, 17, 140])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 48), (64, 40), (801, 37), (7, 1)])
def test_compiled_bf16_products_round_the_inputs_and_sum_in_fp32(rows, inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    x = torch.randn(rows, inputs)
    expected = F.linear(x.bfloat16().float(), layer.weight.bfloat16().float(), layer.bias)
    assert_close(CompiledLinear(layer).rounded("bf16")(x), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", tiny.ROUNDED)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 16), (4, 4, 64), (8, 1, 32)])
def test_the_target_for_training_is_close_and_leaves_evaluation_exact(tmp_path, heads, kv_heads, head_dim, precision):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    target = tiny.load_target(
        tiny.save_model(tmp_path, "mistral", sliding_window=21, **sizes), training_precision=precision
    )
    tokens = torch.randint(3, 64, (1, 45))

    def read(each):
        taps, final = each.forward(KVCache(each.runtime), tokens, [0], (1, 2))
        return torch.cat([taps, each.logits(final)], -1)

    exact = read(target)
    rounded = read(target.for_training())
    assert 1e-5 < (rounded - exact).norm() / exact.norm() < (0.03 if precision == "bf16" else 0.003)
    assert torch.equal(read(target), exact)


@pytest.mark.compiler
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 8), (1, 37), (11, 1), (3, 5)])
def test_many_queries_attend_to_common_keys_as_transformers_does(tmp_path, monkeypatch, window, rows, width, threads):
    folder = tiny.save_model(tmp_path, "mistral", sliding_window=window, head_dim=16, max_position_embeddings=1024)
    target = tiny.load_target(folder)
    tokens = torch.randint(3, 64, (rows, 600 + width))
    tokens[:, :590] = tokens[0, :590].clone()
    expected = AutoModelForCausalLM.from_pretrained(folder).model(tokens).last_hidden_state[:, 600:]
    cache = KVCache(target.runtime, rows)
    cache.shared = 590
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    target.forward(cache, tokens[:, :600], [0] * rows)
    assert_close(target.forward(cache, tokens[:, 600:], [600] * rows).final, expected, atol=1e-4, rtol=0)


@needs_bf16
def test_rows_read_their_shared_tokens_from_the_first(tmp_path):
    folder = tiny.save_model(tmp_path, "mistral", sliding_window=None, head_dim=16)
    target = tiny.load_target(folder, training_precision="bf16").for_training()
    tokens = torch.randint(3, 64, (3, 145))
    tokens[:, :133] = tokens[0, :133]
    cache = KVCache(target.runtime, 3)
    expected = target.forward(cache, tokens, [0] * 3).final[:, 140:]
    cache.shared = 133
    for tensors in cache.layers.values():
        for tensor in tensors:
            tensor[1:, :, :128] = 0
    assert_close(target.forward(cache, tokens[:, 140:], [140] * 3).final, expected, atol=0.03, rtol=0)


@needs_bf16
def test_a_compiled_cache_of_one_precision_is_refused_in_the_other(model):
    target = tiny.load_target(model, training_precision="bf16")
    tokens = torch.randint(3, 64, (1, 5))
    target.for_training().forward(rounded := KVCache(target.runtime), tokens, [0])
    with pytest.raises(TypeError, match="a cache serves one model"):
        target.forward(rounded, tokens, [5])


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"bf16": 0.25, "int16": 0.6}, "bf16"),
        ({"bf16": 100, "int16": 0.6}, "int16"),
        ({"bf16": 0.9, "int16": 0.9}, None),
        ({"bf16": 100}, None),
    ],
)
def test_auto_trains_in_what_one_stored_probe_found_clearly_faster(monkeypatch, tmp_path, costs, expected):
    if expected == "int16" and not tiny.HAS_INT16:
        pytest.skip("needs AVX2")
    monkeypatch.setattr(matmul, "user_cache", lambda: tmp_path)
    monkeypatch.setattr(device, "fastest_products", matmul.fastest_products.__wrapped__)
    monkeypatch.setattr(matmul, "products", lambda *sizes: {"fp32": 1} | costs)
    monkeypatch.setattr(matmul.timeit, "timeit", lambda cost, **options: cost)
    for _ in range(2):
        runtime = Runtime.choose("cpu", training_precision="auto")
        assert (runtime.training_precision, runtime.dtype) == (expected, torch.float32)
        assert runtime.training_dtype == (torch.bfloat16 if expected == "bf16" else torch.float32)
        monkeypatch.setattr(matmul, "products", None)
    assert Runtime.choose("cpu", "fp32", training_precision="auto").training_precision is None


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("clang++") or os.environ.get("CI")), reason="needs clang++ with OpenMP")
def test_the_kernels_built_by_clang_run_a_model_on_unaligned_rows(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    process = jobs.CONTEXT.Process(target=run_on_own_kernels, args=(dict(os.environ), model))
    process.start()
    process.join()
    assert (process.exitcode, len(list(tmp_path.rglob("*.so")))) == (0, 1)


def run_on_own_kernels(environment, model):
    os.environ.update(environment)
    compiled.library.cache_clear()
    tiny.load_target(model, "native")  # It checks its logits against those of transformers.
    layer = nn.Linear(33, 37)
    x = torch.randn(5, 33)
    assert_close(CompiledLinear(layer)(x), layer(x), atol=2e-5, rtol=1e-5)
    if tiny.HAS_INT16:
        assert_close(CompiledLinear(layer).rounded("int16")(x), layer(x), atol=1e-3, rtol=0)
        assert_close(int16.matmul(x.T, x), x.T @ x, atol=3e-3, rtol=0)
