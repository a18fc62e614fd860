"""Reads and writes the config.json of DFlash and DSpark, and translates it for each export."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Qwen3Config

from distill import require
from distill.drafters.checkpoint import NESTED, SLIDING, decoder_config, read_fields, refuse_options, require_fit
from distill.drafters.layers import checked_taps
from distill.drafters.traits import GgufDraft, Traits
from distill.drafters.vocab import vocabulary_maps
from distill.targets import Pretrained

_KEYS = (
    *("target_layer_ids", "aux_hidden_state_layer_ids", "mask_token_id", "block_size", "sample_from_anchor"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("sliding_window_non_causal", "is_causal", "causal", "use_swa", "swa_window_size", "projector_type"),
)
_GGUF_NAMES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "confidence_head.proj": "conf_proj",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
}


@dataclass(frozen=True)
class BlockLayout:
    taps: tuple[int, ...]
    mask_token: int
    block_size: int  # The slots that it was trained with.
    from_anchor: bool = False  # The anchor's slot predicts too.
    markov_rank: int = 0
    confidence: bool = False
    causal: bool | None = None  # For all layers. If None, the engines make only the sliding ones causal.

    @property
    def family(self) -> str:
        """Return "dspark" or "dflash". Engines let only DSpark predict from the anchor's slot."""
        return "dspark" if self.markov_rank or self.from_anchor else "dflash"

    def causal_layers(self, config: Any) -> list[bool]:
        """Return, for each layer, whether a slot of the block is kept from seeing later slots."""
        return [kind == SLIDING if self.causal is None else self.causal for kind in config.layer_types]

    def heads(self) -> dict[str, Any]:
        """Return the fields of config.json that describe what the family adds to DFlash."""
        if self.family == "dflash":
            return {}
        confidence = dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), self.confidence)
        return {"markov_rank": self.markov_rank, "markov_head_type": "vanilla"} | confidence

    def fields(self, target_layers: int) -> dict[str, Any]:
        """Return the family's fields of config.json in the flat layout."""
        shared = {"mask_token_id": self.mask_token, "target_layer_ids": [tap - 1 for tap in self.taps]}
        fields = shared | {"dflash_config": shared, "block_size": self.block_size, "num_target_layers": target_layers}
        if self.causal is not None:
            fields["is_causal"] = self.causal
        if self.family == "dflash":
            return fields | {"architectures": ["DFlashDraftModel"]}
        name = "Qwen3DSparkModel"  # vLLM takes DSparkDraftModel for DeepSeek-V4.
        return fields | self.heads() | {"architectures": [name], "sample_from_anchor": self.from_anchor}


def block_fields(pretrained: Pretrained) -> dict[str, Any]:
    """Read a block drafter's config.json, with all nested settings lifted to the top level."""
    fields = read_fields(pretrained)
    inner = fields.pop("dflash_config", None) or {}
    return fields | inner


def read_layout(pretrained: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    return parse_layout(pretrained, target, block_fields(pretrained))


def parse_layout(pretrained: Pretrained, target: Pretrained, fields: dict[str, Any]) -> tuple[Qwen3Config, BlockLayout]:
    """Build the decoder's config and the layout from a draft's `fields`, and refuse what is not implemented."""
    is_nested = "speculators_model_type" in fields
    is_dspark = "dspark" in str(fields.get("architectures")).lower()
    if is_nested and is_dspark:  # The defaults of speculators' own class.
        fields = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True} | fields
    rank = fields.get("markov_rank") or 0
    confidence = bool(fields.get("enable_confidence_head"))
    unsupported = {
        f"projector_type={fields.get('projector_type')}": fields.get("projector_type") not in (None, "dspark"),
        "a Markov head other than vanilla": rank and fields.get("markov_head_type", "vanilla") != "vanilla",
        "confidence without the Markov head": confidence and not (rank and fields.get("confidence_head_with_markov")),
    }
    refuse_options(pretrained, unsupported)
    config, causal = _read_attention(pretrained, fields, is_nested)
    require_fit(pretrained, fields, target)
    # The flat layout counts layers' outputs.
    taps = fields.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in fields.get("target_layer_ids") or ()]
    taps = taps or _first_taps(target.config.num_hidden_layers, config.num_hidden_layers)
    if fields.get("mask_token_id") is None:
        fields = fields | {"mask_token_id": _first_mask(target)}
    missing = [key for key in ("mask_token_id", "block_size") if fields.get(key) is None]
    require(not missing, f"The config.json of {pretrained.name} lacks {', '.join(missing)}.")
    window = config.sliding_window
    refuse_options(pretrained, {"a window no wider than its block": window and window <= fields["block_size"]})
    layout = BlockLayout(
        taps=checked_taps(taps, target),
        mask_token=fields["mask_token_id"],
        block_size=fields["block_size"],
        from_anchor=fields.get("sample_from_anchor", is_dspark and not is_nested),
        markov_rank=rank,
        confidence=confidence,
        causal=causal,
    )
    return config, layout


def _first_taps(target_layers: int, layers: int) -> list[int]:
    """Return the taps of the first DFlash drafts, whose configs name none: one for each layer, spread evenly."""
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) + 1 for index in range(layers)]


def _first_mask(target: Pretrained) -> int | None:
    """Return their mask token, <|MASK|>. A tokenizer that lacks it gave it the first free id, as SGLang does."""
    tokenizer = target.tokenizer
    token: int = tokenizer.get_vocab().get("<|MASK|>", len(tokenizer))
    return token if token < target.config.vocab_size else None


def _read_attention(pretrained: Pretrained, fields: dict[str, Any], is_nested: bool) -> tuple[Qwen3Config, bool | None]:
    """Return the decoder's config with its windows, and `BlockLayout.causal`. Each trainer spells them its own way."""
    causal = next((bool(fields[key]) for key in ("is_causal", "causal") if fields.get(key) is not None), None)
    if is_nested and fields.get("sliding_window_non_causal") and causal is None:
        causal = False
    fields = fields | {"sliding_window": fields.get("swa_window_size") or fields.get("sliding_window")}
    if fields.get("use_swa") and SLIDING not in (fields.get("layer_types") or ()):
        fields["layer_types"] = [SLIDING] * fields.get("num_hidden_layers", 1)
        causal = bool(causal)
    config = decoder_config(pretrained, fields, "qwen3", own=_KEYS)
    return config, None if {kind == SLIDING for kind in config.layer_types} == {causal} else causal


class BlockTraits(Traits):
    parallel = True

    @property
    def max_depth(self) -> int:
        return self.layout.block_size if self.layout.from_anchor else self.layout.block_size - 1

    def to_flat(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target_config: Any
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        fields = self.layout.fields(target_config.num_hidden_layers)
        if len(vocabulary) < target_config.vocab_size:
            fields["draft_vocab_size"] = len(vocabulary)
            tensors = tensors | vocabulary_maps(vocabulary, target_config.vocab_size)
        return fields, tensors

    def to_speculators(self) -> dict[str, Any]:
        layout = self.layout
        causal = self.layout.causal_layers(self.config)
        slides = [kind == SLIDING for kind in self.config.layer_types]
        require(not any(causal) or causal == slides, "In the speculators layout, only sliding layers can be causal.")
        return layout.heads() | {  # Every switch is written, since the defaults of its readers differ.
            "aux_hidden_state_layer_ids": list(layout.taps),
            "block_size": layout.block_size,
            "mask_token_id": layout.mask_token,
            "sample_from_anchor": layout.from_anchor,
            "sliding_window_non_causal": not any(causal),  # Without it, vLLM makes even the full layers causal.
            NESTED: {"is_causal": causal[0]} if len(set(causal)) == 1 else {},  # For DSpark, vLLM reads no other key.
            "architectures": ["DSparkDraftModel" if self.family == "dspark" else "DFlashDraftModel"],
        }

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        layout = self.layout
        own = {"target_layers": list(layout.taps), "block_size": layout.block_size}
        if self.family == "dspark":
            own |= {"sample_from_anchor": layout.from_anchor, "has_confidence_head": layout.confidence}
        if all(layout.causal_layers(self.config)):  # llama.cpp has one switch for all layers.
            own["attention.causal"] = True
        if window := self.config.sliding_window:
            slides = [kind == SLIDING for kind in self.config.layer_types]
            own |= {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}
        mask = {"tokenizer.ggml.mask_token_id": layout.mask_token}
        return GgufDraft("dflash", {f"dflash.{key}": value for key, value in own.items()} | mask, _GGUF_NAMES)
