"""What a GGUF file says about RoPE leads llama.cpp to the frequencies and the scale that transformers uses."""

import math

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from distill.formats.gguf_models import is_writable
from distill.formats.gguf_rope import gguf_rope

YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 4096}
SIZES = {"head_dim": 64, "max_position_embeddings": 131072}
BUILT_IN = [
    {},
    {"beta_fast": 32.0, "beta_slow": 1.0},
    {"attention_factor": 1.0},
    {"mscale": 1.0, "mscale_all_dim": 2.0},
]
OTHERS = [{"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}, {"beta_fast": 4.0, "attention_factor": 1.5}]


def in_llama_cpp(rope):
    """Return the frequencies and the scale that llama.cpp takes from a file, for heads of 64 channels."""
    base = rope.metadata["rope.freq_base"]
    frequencies = base ** -(torch.arange(32) / 32) / (1 if rope.factors is None else rope.factors)
    scale = rope.metadata.get("rope.scaling.attn_factor", 1.0)
    if rope.metadata.get("rope.scaling.type") == "yarn":
        factor = rope.metadata["rope.scaling.factor"]
        turns = rope.metadata["rope.scaling.original_context_length"] / (2 * math.pi)
        first = math.floor(32 * math.log(turns / 32, base))
        last = math.ceil(32 * math.log(turns, base))
        slowed = ((torch.arange(32) - first) / (last - first)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / factor, slowed)
        scale *= 1 + 0.1 * math.log(factor)
    return frequencies, scale


@pytest.mark.parametrize("kind", [LlamaConfig, Qwen3Config])
@pytest.mark.parametrize("settings", BUILT_IN + OTHERS, ids=str)
def test_any_yarn_of_a_draft_is_written_exactly(kind, settings):
    config = kind(rope_parameters=YARN | settings, **SIZES)
    assert is_writable(config)
    expected = LlamaRotaryEmbedding(config)
    frequencies, scale = in_llama_cpp(gguf_rope(config))
    assert_close(frequencies, expected.inv_freq, rtol=1e-5, atol=0)
    assert scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("settings", BUILT_IN + OTHERS, ids=str)
def test_a_whole_qwen_is_written_only_with_llama_cpps_own_frequencies(settings):
    config = Qwen3Config(rope_parameters=YARN | settings, architectures=["Qwen3ForCausalLM"], **SIZES)
    assert is_writable(config) == (settings in BUILT_IN)
