"""EAGLE-3's config.json, as the engines read it."""

from dataclasses import dataclass
from typing import Any

from distill.checkpoint import require_fit
from distill.drafters.fields import DECODERS, decoder_config, read_fields, refuse_options
from distill.drafters.layers import checked_taps
from distill.errors import require
from distill.pretrained import Pretrained

TAPS = "eagle_aux_hidden_state_layer_ids"
VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_ALWAYS_ON = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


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

    def fields(self, decoder: str) -> dict[str, Any]:
        return {name: True for name, used in self.variants.items() if used} | {
            "architectures": ["LlamaForCausalLMEagle3" if decoder == "llama" else "Eagle3Qwen3ForCausalLM"],
            "tie_word_embeddings": False,
            TAPS: list(self.taps),
            "eagle_config": {TAPS: [tap - 1 for tap in self.taps]},  # SGLang counts layers' outputs.
        }


def usual_taps(layers: int) -> list[int]:
    require(layers >= 3, f"EAGLE-3 taps three layers, and the target has {layers}. Use drafter=lm.")
    return [2, layers // 2, layers - 3] if layers >= 7 else [0, layers // 2, layers - 1]


def read_layout(source: Pretrained, target: Pretrained) -> tuple[Any, Eagle3Layout]:
    fields = read_fields(source)
    nested, kind = dict(fields.pop("eagle_config", None) or {}), fields.get("model_type", "llama")
    outputs = nested.pop(TAPS, None) or fields.get("target_layer_ids")  # These two count layers' outputs.
    fields = nested | fields
    refuse_options(
        source,
        {
            f"a layer of type {kind}": kind not in DECODERS,
            "more than one layer": fields.get("num_hidden_layers", 1) != 1,
            **{f"{name}=false": not fields.get(name, True) for name in _ALWAYS_ON},
        },
    )
    config = decoder_config(source, fields, kind, (TAPS, "target_layer_ids", *VARIANTS, *_ALWAYS_ON))
    require_fit(source, fields, target)
    taps = fields.get(TAPS) or [layer + 1 for layer in outputs or ()] or usual_taps(target.config.num_hidden_layers)
    return config, Eagle3Layout(checked_taps(taps, target), *(bool(fields.get(name)) for name in VARIANTS))
