"""A feature-reading draft's config.json, flat or in the speculators layout, with nothing in it passed over."""

from collections.abc import Collection
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import LlamaConfig, Qwen3Config

from distill.errors import UserError, require
from distill.files import read_json
from distill.pretrained import Pretrained

DECODERS = {"llama": LlamaConfig, "qwen3": Qwen3Config}
NESTED = "transformer_layer_config"
FULL, SLIDING = "full_attention", "sliding_attention"

# Other spellings of the decoder's settings, and notes on how a draft was trained or packed.
_HARMLESS = {
    *("rope_theta", "rope_scaling", "torch_dtype", "model_type", "draft_vocab_size", "target_hidden_size"),
    *("speculators_config", "speculators_model_type", "speculators_version", "auto_map", "has_no_defaults_at_init"),
    *("embed_requires_grad", "num_anchors", "max_anchors", "ttt_length", "step_loss_decay", "num_target_layers"),
    *("target_model_name_or_path", "target_model_type", "draft_num_hidden_layers", "pretraining_tp"),
    *("max_window_layers", "layer_types", "sliding_window", "use_sliding_window", "partial_rotary_factor"),
    *("return_dict", "output_attentions", "output_hidden_states", "attn_implementation"),
    *("confidence_head_alpha", "parallel_draft_heads_num_layers"),
}
# Other trainers' options, at the value at which they are what we compute.
_NEUTRAL = {
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "projector_type": "dspark",
    "attention_mode": "gqa",
    "logit_scale": 1,
}


def read_fields(source: Pretrained) -> dict[str, Any]:
    """With the decoder's settings at the top."""
    fields = read_json(source.folder / "config.json")
    nested = fields.pop(NESTED, None) or {}
    require(isinstance(nested, dict), f"The {NESTED} of {source.name} is no JSON object.")
    return fields | {key: value for key, value in nested.items() if key != "architectures"}


def decoder_config(source: Pretrained, fields: dict[str, Any], kind: str, own: Collection[str]) -> Any:
    """`own` are the keys that the family reads. Any other that is switched on is refused."""
    known = {*DECODERS[kind]().to_dict(), *_HARMLESS, *own, *_NEUTRAL}
    rope = fields | (fields.get("rope_parameters") or fields.get("rope_scaling") or {})
    window = fields.get("sliding_window")
    usual_kind = SLIDING if window and fields.get("use_sliding_window", True) else FULL
    kinds = fields.get("layer_types") or [usual_kind] * fields.get("num_hidden_layers", 1)
    options = {
        **{key: value for key, value in fields.items() if key not in known and not key.startswith("_")},
        **{f"{name} layers": name not in (FULL, SLIDING) for name in kinds},
        "sliding layers with no sliding_window": SLIDING in kinds and not window,
        **{f"{key}={fields[key]}": True for key, usual in _NEUTRAL.items() if fields.get(key) not in (None, usual)},
        "a partial rotary factor": rope.get("partial_rotary_factor") not in (None, 1),
        "multimodal RoPE": rope.get("mrope_section"),
        "another width than its target's": fields.get("target_hidden_size") not in (None, fields.get("hidden_size")),
    }
    refuse_options(source, options)
    usual = {*DECODERS[kind]().to_dict(), "rope_theta", "rope_scaling"}
    usual -= {"model_type", "sliding_window", "use_sliding_window"}
    settings = {key: value for key, value in fields.items() if key in usual and value is not None}
    settings.setdefault("num_key_value_heads", fields.get("num_attention_heads"))
    if SLIDING in kinds:
        settings |= {"sliding_window": window, "use_sliding_window": True, "layer_types": kinds}
    try:
        return DECODERS[kind].from_dict(settings)
    except (StrictDataclassError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The config.json of {source.name} is invalid: {' '.join(str(error).split())}") from error


def refuse_options(source: Pretrained, options: dict[str, Any]) -> None:
    used = [name for name, present in options.items() if present]
    require(not used, f"{source.name} uses {' and '.join(used)}, which is not implemented. Use a draft without.")
