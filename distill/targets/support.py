"""Decides from a model's config whether it can be a target, and whether our static cache may serve it."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, DynamicCache

from distill import UserError, first_line, require
from distill.runtime.attention import CHUNKED
from distill.targets.pretrained import Pretrained
from distill.targets.quantised import require_readable

FAST = "fast"
GENERAL = "general"
CHAINS_ONLY = "runs on the general path, whose cache follows one branch, so it serves chains and no trees"
_STATIC_LAYERS = {"full_attention", "sliding_attention", CHUNKED}


def refusal(pretrained: Pretrained) -> str:
    """Return the opening of a message that refuses a target."""
    return f"{pretrained.name} ({pretrained.config.model_type}) is not supported as a target"


def require_supported(pretrained: Pretrained) -> None:
    """Refuse a model whose config shows that it cannot be a target."""
    weights = pretrained.base or pretrained
    require_readable(weights.name, weights.quantisation)
    whole = pretrained.whole_config
    fault = refusal(pretrained)
    require(not whole.is_encoder_decoder, f"{fault}: it is an encoder-decoder, and a target is a causal model.")
    known = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    model = next((mapping[type(whole)] for mapping in known if type(whole) in mapping), None)
    require(model or getattr(whole, "auto_map", None), f"{fault}: transformers does not generate text with it.")
    if model and not model._supports_default_dynamic_cache():
        raise UserError(f"{fault}: it keeps a state of its own kind, from which rejected tokens cannot be rolled back.")
    if why_general(pretrained.config):
        try:
            can_roll_back = DynamicCache(config=pretrained.config).is_croppable
        except (KeyError, AttributeError) as error:
            raise UserError(f"{fault}: transformers has no cache for its layers ({first_line(error)}).") from None
        require(can_roll_back, f"{fault}: transformers cannot roll back the cache of its layers.")


def why_general(config: Any) -> str | None:
    """Return what in a text config rules out the fast path, or None. The check at load may still rule it out."""
    if kinds := set(getattr(config, "layer_types", None) or ()) - _STATIC_LAYERS:
        return f"it has {', '.join(sorted(kinds))} layers"
    if getattr(config, "attn_temperature_tuning", False):  # It shows only after thousands of tokens.
        return "it scales its queries by the length of its own cache"
    return None
