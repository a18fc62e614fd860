"""Describes an MTP head, and translates Qwen's to GGUF."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from distill import require
from distill.drafters.mtp.files import HeadFiles
from distill.drafters.traits import GgufDraft, Traits
from distill.targets import Pretrained

_ARCHITECTURES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
_LAYER = "decoder.layers.0."
_BLOCK = {
    "fc": "nextn.eh_proj",
    "embedding_norm": "nextn.enorm",
    "hidden_norm": "nextn.hnorm",
    "decoder.norm": "nextn.shared_head_norm",
    f"{_LAYER}input_layernorm": "attn_norm",
    f"{_LAYER}post_attention_layernorm": "post_attention_norm",
    f"{_LAYER}self_attn.o_proj": "attn_output",
    **{f"{_LAYER}self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"{_LAYER}self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
}
_MLP = ("gate", "up", "down")
_PACKED = re.compile(r"qweight|_packed|weight_scale|_blocks")


@dataclass(frozen=True)
class MtpTraits(Traits):
    is_quantised: bool = False

    native = True

    @property
    def has_gguf(self) -> bool:
        """Return whether `to_gguf` knows the head's architecture."""
        return self.config.model_type in _ARCHITECTURES

    def is_stored_like(self, served: Pretrained) -> bool:
        """Return whether the head is quantised if and only if the served model's own is."""
        if served.base or not served.is_quantised:  # An adapter is served merged, and so is not quantised.
            return not self.is_quantised
        return self.is_quantised or _has_plain_head(served)

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        config = pretrained.config
        rope = config.rope_parameters
        fix = f"Run llama.cpp's convert_hf_to_gguf.py with --mtp on {pretrained.name}."
        require(self.has_gguf, f"The head of a {config.model_type} is not written here. {fix}")
        require(rope["rope_type"] == "default", f"This head has {rope['rope_type']} RoPE. {fix}")
        fields = {
            "block_count": config.num_hidden_layers + 1,
            "nextn_predict_layers": 1,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", None),
            "expert_count": getattr(config, "num_experts", None),
            "expert_used_count": getattr(config, "num_experts_per_tok", None),
            "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
            "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), config.head_dim),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types] + [False],
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
            "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        }
        name = _ARCHITECTURES[config.model_type]
        metadata = {f"{name}.{key}": value for key, value in fields.items() if value}
        return GgufDraft(name, metadata, tensors=lambda: _gguf_tensors(HeadFiles(pretrained)))


def _has_plain_head(model: Pretrained) -> bool:
    """Return whether a quantised model's config leaves its head out, as many do, and its files agree."""
    root = HeadFiles(model).root
    is_left_out = re.search(rf"mtp|layers\.{model.config.num_hidden_layers}\b", str(model.quantisation))
    is_packed = any(name.startswith(str(root)) and _PACKED.search(name) for name in model.shards)
    return bool(root and is_left_out and not is_packed)


def _gguf_tensors(files: HeadFiles) -> Iterator[tuple[str, Tensor]]:
    """Yield the head as the block after the target's last. Qwen's norms scale by 1 + w, and llama.cpp's by w."""
    config = files.pretrained.config
    mlp = f"{_LAYER}mlp."
    block = {theirs: files.read(f"{ours}.weight") for ours, theirs in _BLOCK.items()}
    if getattr(config, "num_experts", None):
        block["ffn_gate_exps"], block["ffn_up_exps"] = files.read(f"{mlp}experts.gate_up_proj").chunk(2, 1)
        block["ffn_down_exps"] = files.read(f"{mlp}experts.down_proj")
        block["ffn_gate_inp"] = files.read(f"{mlp}gate.weight").float()
        block["ffn_gate_inp_shexp"] = files.read(f"{mlp}shared_expert_gate.weight")[0]
        block |= {f"ffn_{x}_shexp": files.read(f"{mlp}shared_expert.{x}_proj.weight") for x in _MLP}
    else:
        block |= {f"ffn_{x}": files.read(f"{mlp}{x}_proj.weight") for x in _MLP}
    shared = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
    tensors = {theirs: files.read_shared(ours) for theirs, ours in shared.items()}
    for name, tensor in (tensors | {f"blk.{config.num_hidden_layers}.{k}": v for k, v in block.items()}).items():
        if tensor is not None:  # A head that is tied to the embedding has no tensor.
            yield f"{name}.weight", tensor.float() + 1 if name.endswith("norm") else tensor.contiguous()
