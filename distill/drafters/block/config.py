"""Reads and writes the config.json of DFlash and DSpark, and says what it means for each engine and export."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from transformers import Qwen3Config

from distill import read_json, require
from distill.drafters import FULL_VOCABULARY, Rules, Traits, checked_taps, vocabulary_maps
from distill.drafters.block.scaled import for_scaled_embeddings, is_scaled
from distill.drafters.block.tables import ignored_tables
from distill.drafters.checkpoint import NESTED, SLIDING, decoder_config, read_fields, refuse_options, require_fit
from distill.drafters.tables import EMBEDDING, MASK, OWN_TABLES, own_tables, replaced_tables
from distill.targets import Pretrained

_KEYS = (
    *("target_layer_ids", "aux_hidden_state_layer_ids", "mask_token_id", "block_size", "sample_from_anchor"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("sliding_window_non_causal", "is_causal", "causal", "use_swa", "swa_window_size", "projector_type"),
)
_TRANSFORMERS = """\
names = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
draft = MuseGlimmerAssistantModel.from_pretrained({draft!r}, key_mapping=names, block_size={width}).to(target.device)
options = {{"assistant_model": draft, "speculation_type": "dflash"}}"""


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
    config, causal = _attention(pretrained, fields, is_nested)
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
    from_anchor = fields.get("sample_from_anchor", is_dspark and not is_nested)
    sizes = fields["mask_token_id"], fields["block_size"]
    return config, BlockLayout(checked_taps(taps, target), *sizes, from_anchor, rank, confidence, causal)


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


def _attention(pretrained: Pretrained, fields: dict[str, Any], is_nested: bool) -> tuple[Qwen3Config, bool | None]:
    """Return the decoder's config with its windows, and `BlockLayout.causal`. Each trainer spells them its own way."""
    causal = next((bool(fields[key]) for key in ("is_causal", "causal") if fields.get(key) is not None), None)
    if is_nested and fields.get("sliding_window_non_causal") and causal is None:
        causal = False
    fields = fields | {"sliding_window": fields.get("swa_window_size") or fields.get("sliding_window")}
    if fields.get("use_swa") and SLIDING not in (fields.get("layer_types") or ()):
        fields["layer_types"] = [SLIDING] * fields.get("num_hidden_layers", 1)
        causal = bool(causal)
    config = decoder_config(pretrained, fields, "qwen3", _KEYS)
    return config, None if {kind == SLIDING for kind in config.layer_types} == {causal} else causal


class BlockTraits(Traits):
    parallel = True
    gguf_names: ClassVar = {"fc": "fc", "hidden_norm": "enc.output_norm", "confidence_head.proj": "conf_proj"}
    gguf_names |= {"markov_head.markov_w1": "markov_w1", "markov_head.markov_w2": "markov_w2"}

    @property
    def methods(self) -> dict[str, str]:
        methods = {"vllm": self.family, "sglang": self.family.upper(), "llama.cpp": f"draft-{self.family}"}
        return methods | ({"transformers": "dflash"} if self.family == "dflash" else {})

    @property
    def max_depth(self) -> int:
        return self.layout.block_size - 1 + self.layout.from_anchor

    def refused(self, engine: str, target: Pretrained) -> Rules:
        is_dspark = self.family == "dspark"
        is_gemma = target.config.model_type.startswith("gemma")
        has_mask = MASK in own_tables(self.config)
        needs_all_tokens = engine == ("sglang" if is_dspark else "transformers")
        return {
            f"{self.family} with a reduced vocabulary{FULL_VOCABULARY}": needs_all_tokens and self.reduced,
            "a block drafter that taps layer 0; raise drafter.taps": engine == "sglang" and 0 in self.layout.taps,
            "dspark with no Markov head": engine != "vllm" and is_dspark and not self.layout.markov_rank,
            "dspark with its own mask vector on a Gemma": engine == "sglang" and has_mask and self._is_scaled(target),
            "dflash on a Gemma, whose embedding it would scale; use drafter=lm": engine == "transformers" and is_gemma,
        }

    def ignored(self, engine: str, target: Pretrained, depth: int) -> Rules:
        causal = self.layout.causal_layers(self.config) if self.config else []
        has_fixed_block = engine in ("llama.cpp", "transformers")
        return {
            **replaced_tables(self.config, ignored_tables(engine, self.family, target)),
            f"the reduced vocabulary{FULL_VOCABULARY}": self.reduced and (engine, self.family) == ("sglang", "dflash"),
            f"depths above the block's {self.max_depth}; lower eval.depths": has_fixed_block and depth > self.max_depth,
            "that layers of the block are causal": any(causal)
            and (engine == "transformers" or (engine == "llama.cpp" and not all(causal))),
        }

    def _is_scaled(self, target: Pretrained) -> bool:
        """Return whether SGLang gives this draft scaled embeddings. For DFlash, it undoes the scale."""
        return self.family == "dspark" and is_scaled(target)

    def is_misread(self, engine: str, pretrained: Pretrained, target: Pretrained) -> bool:
        stored = read_json(pretrained.folder / "config.json")
        if engine == "sglang":
            return self._is_scaled(target) and EMBEDDING not in stored.get(OWN_TABLES, ())
        if engine != "vllm" or NESTED not in stored or "is_causal" in stored[NESTED]:
            return False
        # Without that key, vLLM makes DSpark's sliding layers causal, and all or none of DFlash's.
        if self.family == "dspark":
            served = [kind == SLIDING for kind in self.config.layer_types]
        else:
            served = [not stored.get("sliding_window_non_causal", True)] * self.config.num_hidden_layers
        return served != self.layout.causal_layers(self.config)

    def engine_options(self, engine: str, depth: int) -> dict[str, str]:
        if engine == "transformers":
            return {"class": "MuseGlimmerAssistantModel", "code": _TRANSFORMERS}
        # Unlike SGLang's count of draft tokens, this size leaves out the anchor.
        return {"dspark-block-size": str(depth)} if (engine, self.family) == ("sglang", "dspark") else {}

    def flat_checkpoint(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target: Pretrained
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        fields = self.layout.fields(target.config.num_hidden_layers)
        size = target.config.vocab_size
        own = own_tables(self.config)
        if self._is_scaled(target) and MASK not in own:
            tensors = for_scaled_embeddings(tensors, target) or tensors
            fields[OWN_TABLES] = sorted({*own, EMBEDDING})
        if not self.reduced:
            return fields, tensors
        return fields | {"draft_vocab_size": len(vocabulary)}, tensors | vocabulary_maps(vocabulary, size)

    def speculators_fields(self) -> dict[str, Any]:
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

    def gguf_metadata(self, target: Pretrained) -> tuple[str, dict[str, Any]]:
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
        return "dflash", {f"dflash.{key}": value for key, value in own.items()} | mask
