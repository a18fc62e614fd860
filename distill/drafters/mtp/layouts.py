"""Knows where each maker's checkpoints keep their MTP head, and which decoder that head's layer belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

_OWN = ("fc.", "embedding_norm.", "hidden_norm.")


@dataclass(frozen=True)
class HeadLayout:
    """Says how one maker stores its head."""

    root: str  # What the names of the head's tensors begin with, after any prefix of the model. {} counts its layers.
    names: Mapping[str, str]  # Our name for each part, and the maker's. The first match counts.
    settings: Mapping[str, Any]  # What turns the target's config into that of the head's decoder.
    second: str  # Shows that there are several heads, one for each depth.
    zeroes_first: bool = False  # vLLM reads zeros in place of the embedding in the head's first row.

    def decoder_config(self, target: Any) -> Any:
        """Return the config of a stock decoder with the head's layer, whose last norm is the head's."""
        fields = {key: value for key, value in target.to_dict().items() if key not in _DROPPED}
        kind = _DENSE_TWINS.get(target.model_type, target.model_type)
        return AutoConfig.for_model(kind, **fields | _NO_VOCABULARY | dict(self.settings))


def _names(own: tuple[str, str, str], others: dict[str, str]) -> dict[str, str]:
    return dict(zip(_OWN, own, strict=True)) | others


_DROPPED = (
    *("model_type", "quantization_config", "auto_map", "architectures", "dtype"),
    *("num_hidden_layers", "layer_types", "mlp_layer_types", "indexer_types"),
)
_NO_VOCABULARY = {"vocab_size": 1, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
# These attend to the keys that an indexer picks, which are all of them in a context of up to `index_topk` tokens.
_DENSE_TWINS = {"glm_moe_dsa": "deepseek_v3", "deepseek_v32": "deepseek_v3", "glm4_moe_lite": "deepseek_v3"}

_QWEN = HeadLayout(
    "mtp.",
    _names(("fc.", "pre_fc_norm_embedding.", "pre_fc_norm_hidden."), {"decoder.": ""}),
    {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": [], "decoder_sparse_step": 1},
    second="mtp.layers.1.",
)
_DEEPSEEK = HeadLayout(
    "layers.{}.",
    _names(("eh_proj.", "enorm.", "hnorm."), {"decoder.norm.": "shared_head.norm.", "decoder.layers.0.": ""}),
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    second="layers.{}.eh_proj.",
    zeroes_first=True,
)
_NEMOTRON = HeadLayout(
    "mtp.layers.",
    _names(("0.eh_proj.", "0.enorm.", "0.hnorm."), {"decoder.norm_f.": "1.final_layernorm.", "decoder.layers.": ""}),
    {"layers_block_type": ["full_attention", "moe"]},
    second="mtp.layers.2.",
)
LAYOUTS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), _DEEPSEEK),
    "nemotron_h": _NEMOTRON,
}
