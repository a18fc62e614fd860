"""DFlash's and DSpark's config.json, as the engines read it."""

from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from distill.checkpoint import require_fit
from distill.drafters.fields import SLIDING, decoder_config, read_fields, refuse_options
from distill.drafters.layers import checked_taps
from distill.errors import require
from distill.pretrained import Pretrained

_KEYS = (
    *("target_layer_ids", "aux_hidden_state_layer_ids", "mask_token_id", "block_size", "sample_from_anchor"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("sliding_window_non_causal", "is_causal", "causal", "use_swa", "swa_window_size"),
)


@dataclass(frozen=True)
class BlockLayout:
    taps: tuple[int, ...]
    mask_token: int
    block_size: int  # The slots that it was trained with.
    from_anchor: bool = False  # The anchor's slot predicts too.
    markov_rank: int = 0
    confidence: bool = False
    causal: bool | None = None  # Of all layers. Unset, the engines make only the sliding ones causal.

    @property
    def family(self) -> str:
        """Engines let only DSpark predict from the anchor's slot."""
        return "dspark" if self.markov_rank or self.from_anchor else "dflash"

    def causal_layers(self, config: Any) -> list[bool]:
        """In which layers a slot sees no later one."""
        return [kind == SLIDING if self.causal is None else self.causal for kind in config.layer_types]

    def heads(self) -> dict[str, Any]:
        if self.family == "dflash":
            return {}
        confidence = dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), self.confidence)
        return {"markov_rank": self.markov_rank, "markov_head_type": "vanilla"} | confidence

    def fields(self, target_layers: int) -> dict[str, Any]:
        shared = {"mask_token_id": self.mask_token, "target_layer_ids": [tap - 1 for tap in self.taps]}
        fields = shared | {"dflash_config": shared, "block_size": self.block_size, "num_target_layers": target_layers}
        if self.causal is not None:
            fields["is_causal"] = self.causal
        if self.family == "dflash":
            return fields | {"architectures": ["DFlashDraftModel"]}
        name = "Qwen3DSparkModel"  # vLLM takes DSparkDraftModel for DeepSeek-V4.
        return fields | self.heads() | {"architectures": [name], "sample_from_anchor": self.from_anchor}


def read_layout(source: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    fields = read_fields(source)
    fields |= fields.pop("dflash_config", None) or {}
    is_nested, is_dspark = "speculators_model_type" in fields, "dspark" in str(fields.get("architectures")).lower()
    if is_nested and is_dspark:  # The defaults of speculators' own class.
        fields = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True} | fields
    rank, confidence = fields.get("markov_rank") or 0, bool(fields.get("enable_confidence_head"))
    unsupported = {
        "a Markov head other than vanilla": rank and fields.get("markov_head_type", "vanilla") != "vanilla",
        "confidence without the Markov head": confidence and not (rank and fields.get("confidence_head_with_markov")),
    }
    refuse_options(source, unsupported)
    config, causal = _attention(source, fields, is_nested)
    require_fit(source, fields, target)
    # The flat layout counts layers' outputs.
    taps = fields.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in fields.get("target_layer_ids") or ()]
    needed = {"target_layer_ids": taps or None} | {key: fields.get(key) for key in ("mask_token_id", "block_size")}
    missing = [key for key, value in needed.items() if value is None]
    require(not missing, f"The config.json of {source.name} lacks {', '.join(missing)}.")
    window = config.sliding_window
    refuse_options(source, {"a window no wider than its block": window and window <= fields["block_size"]})
    from_anchor = fields.get("sample_from_anchor", is_dspark and not is_nested)
    sizes = fields["mask_token_id"], fields["block_size"]
    return config, BlockLayout(checked_taps(taps, target), *sizes, from_anchor, rank, confidence, causal)


def _attention(source: Pretrained, fields: dict[str, Any], is_nested: bool) -> tuple[Qwen3Config, bool | None]:
    """The decoder with its windows, and `BlockLayout.causal`. Each trainer spells them in its own way."""
    causal = next((bool(fields[key]) for key in ("is_causal", "causal") if fields.get(key) is not None), None)
    if is_nested and fields.get("sliding_window_non_causal") and causal is None:
        causal = False
    fields = fields | {"sliding_window": fields.get("swa_window_size") or fields.get("sliding_window")}
    if fields.get("use_swa") and SLIDING not in (fields.get("layer_types") or ()):
        fields["layer_types"], causal = [SLIDING] * fields.get("num_hidden_layers", 1), bool(causal)
    config = decoder_config(source, fields, "qwen3", _KEYS)
    return config, None if {kind == SLIDING for kind in config.layer_types} == {causal} else causal
