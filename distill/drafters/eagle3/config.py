"""Reads and writes the config.json of EAGLE-3, and translates it for each export."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distill import require
from distill.drafters.checkpoint import DECODERS, NESTED, decoder_config, read_fields, refuse_options, require_fit
from distill.drafters.layers import checked_taps
from distill.drafters.traits import GgufDraft, Traits
from distill.drafters.vocab import vocabulary_maps
from distill.targets import Pretrained

TAPS = "eagle_aux_hidden_state_layer_ids"
VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_ALWAYS_ON = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
_TAP_COUNT = "num_aux_hidden_states"
_KEYS = (TAPS, _TAP_COUNT, "target_layer_ids", *VARIANTS, *_ALWAYS_ON)
_GGUF_NAMES = {"fc": "fc", "input_norm": "enc.output_norm", "layers.0.hidden_norm": "blk.0.attn_norm_2"}
# The targets that SGLang runs with DeepSeek's code.
_DEEPSEEKS = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa", "glm4_moe_lite")


@dataclass(frozen=True)
class Eagle3Layout:
    taps: tuple[int, ...]
    norm_before_residual: bool = False  # The residual is the normed hidden state.
    norm_before_fc: bool = False  # One norm over all taps.
    fc_norm: bool = False  # A norm per tap.
    norm_output: bool = False  # The next depth reads the normed output.

    @property
    def variants(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in VARIANTS}

    def sglang_ids(self, target: str) -> list[int]:
        """Return the ids that make SGLang read these taps from a target of this model type.

        It counts layers' outputs. In DeepSeek's code it does so only if the first id is 1, and otherwise counts their
        inputs. There the order of the ids has no other effect.
        """
        if target not in _DEEPSEEKS or self.taps[0] == 2:
            return [tap - 1 for tap in self.taps]
        return list(reversed(self.taps) if self.taps[0] == 1 else self.taps)


def usual_taps(layers: int) -> list[int]:
    require(layers >= 3, f"EAGLE-3 taps three layers, and the target has {layers}. Use drafter=lm.")
    return [2, layers // 2, layers - 3] if layers >= 7 else [0, layers // 2, layers - 1]


def read_layout(pretrained: Pretrained, target: Pretrained) -> tuple[Any, Eagle3Layout]:
    fields = read_fields(pretrained)
    nested = dict(fields.pop("eagle_config", None) or {})
    kind = fields.get("model_type", "llama")
    outputs = nested.pop(TAPS, None) or fields.get("target_layer_ids")  # These two count layers' outputs.
    fields = nested | fields
    unsupported = {f"a layer of type {kind}": kind not in DECODERS}
    unsupported["more than one layer"] = fields.get("num_hidden_layers", 1) != 1
    refuse_options(pretrained, unsupported | {f"{name}=false": not fields.get(name, True) for name in _ALWAYS_ON})
    config = decoder_config(pretrained, fields, kind, own=_KEYS)
    require_fit(pretrained, fields, target)
    taps = fields.get(TAPS) or [layer + 1 for layer in outputs or ()] or usual_taps(target.config.num_hidden_layers)
    variants = {name: bool(fields.get(name)) for name in VARIANTS}
    return config, Eagle3Layout(checked_taps(taps, target), **variants)


class Eagle3Traits(Traits):
    def to_flat(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target_config: Any
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        layout = self.layout
        architecture = "LlamaForCausalLMEagle3" if self.config.model_type == "llama" else "Eagle3Qwen3ForCausalLM"
        fields = {name: True for name, used in layout.variants.items() if used} | {
            "architectures": [architecture],
            "tie_word_embeddings": False,
            TAPS: list(layout.taps),
            "eagle_config": {TAPS: layout.sglang_ids(target_config.model_type)},
            "draft_vocab_size": len(vocabulary),  # Even with all tokens, or SGLang takes the target's head.
        }
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        if len(vocabulary) < target_config.vocab_size:  # With all tokens, vLLM refuses the maps.
            tensors |= vocabulary_maps(vocabulary, target_config.vocab_size)
        return fields, tensors

    def to_speculators(self) -> dict[str, Any]:
        return self.layout.variants | {
            TAPS: list(self.layout.taps),
            NESTED: {_TAP_COUNT: len(self.layout.taps)},  # Or vLLM expects three.
            "architectures": ["Eagle3DraftModel"],
        }

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        metadata = {
            "eagle3.norm_before_residual": self.layout.norm_before_residual,
            "eagle3.norm_before_fc": self.layout.norm_before_fc,
            "eagle3.target_hidden_size": target.config.hidden_size,
            "eagle3.target_layers": list(self.layout.taps),
        }
        return GgufDraft("eagle3", metadata, _GGUF_NAMES)
