"""Reads and writes the config.json of EAGLE-3, and says what it means for each engine and export."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from distill import read_json, require
from distill.drafters import Rules, Traits, checked_taps, vocabulary_maps
from distill.drafters.checkpoint import DECODERS, NESTED, decoder_config, read_fields, refuse_options, require_fit
from distill.drafters.tables import ignored_by, replaced_tables
from distill.targets import Pretrained

TAPS = "eagle_aux_hidden_state_layer_ids"
VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_ALWAYS_ON = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
_TAP_COUNT = "num_aux_hidden_states"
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

    def fields(self, decoder: str, target: str = "llama") -> dict[str, Any]:
        return {name: True for name, used in self.variants.items() if used} | {
            "architectures": ["LlamaForCausalLMEagle3" if decoder == "llama" else "Eagle3Qwen3ForCausalLM"],
            "tie_word_embeddings": False,
            TAPS: list(self.taps),
            "eagle_config": {TAPS: self.sglang_ids(target)},
        }


def flat_parts(
    layout: Eagle3Layout, config: Any, target: Any, vocabulary: Tensor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the flat layout's own fields and its vocabulary maps, given the draft's config and the target's.

    With the full vocabulary, vLLM refuses the maps, and SGLang needs the size, or it takes the target's head.
    """
    fields = layout.fields(config.model_type, target.model_type) | {"draft_vocab_size": len(vocabulary)}
    is_reduced = len(vocabulary) < target.vocab_size
    return fields, vocabulary_maps(vocabulary, target.vocab_size) if is_reduced else {}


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
    config = decoder_config(pretrained, fields, kind, (TAPS, _TAP_COUNT, "target_layer_ids", *VARIANTS, *_ALWAYS_ON))
    require_fit(pretrained, fields, target)
    taps = fields.get(TAPS) or [layer + 1 for layer in outputs or ()] or usual_taps(target.config.num_hidden_layers)
    return config, Eagle3Layout(checked_taps(taps, target), *(bool(fields.get(name)) for name in VARIANTS))


class Eagle3Traits(Traits):
    gguf_names: ClassVar = {"fc": "fc", "input_norm": "enc.output_norm", "layers.0.hidden_norm": "blk.0.attn_norm_2"}
    methods: ClassVar = {"vllm": "eagle3", "sglang": "EAGLE3", "llama.cpp": "draft-eagle3"}

    def refused(self, engine: str, target: Pretrained) -> Rules:
        layout = self.layout
        is_qwen3 = self.config and self.config.model_type != "llama"
        return {
            "norm_before_residual, which it would skip": engine == "sglang" and layout.norm_before_residual,
            "fc_norm": engine == "llama.cpp" and layout.fc_norm,
            "norm_output, which it would skip": engine == "llama.cpp" and layout.norm_output,
            "EAGLE-3 with other than three taps": engine == "llama.cpp" and len(layout.taps) != 3,
            "EAGLE-3 with only one tap, whose projection it would skip": engine == "sglang" and len(layout.taps) == 1,
            "EAGLE-3 on a Qwen3 layer": engine != "vllm" and is_qwen3,
        }

    def ignored(self, engine: str, target: Pretrained, depth: int) -> Rules:
        window = engine == "llama.cpp" and getattr(self.config, "sliding_window", None)
        return {"the draft's sliding window": window, **replaced_tables(self.config, ignored_by(engine))}

    def is_misread(self, engine: str, pretrained: Pretrained, target: Pretrained) -> bool:
        if engine == "vllm":
            return not self.reduced and "d2t" in pretrained.shards
        stored = read_json(pretrained.folder / "config.json").get("eagle_config") or {}
        return engine == "sglang" and stored.get(TAPS) != self.layout.sglang_ids(target.config.model_type)

    def engine_options(self, engine: str, depth: int) -> dict[str, str]:
        window = engine == "sglang" and getattr(self.config, "sliding_window", None)  # It reads none from the config.
        # Its size leaves out the token itself.
        return {"num-draft-tokens": str(depth + 1), "draft-window-size": str(window - 1)} if window else {}

    def standard_name(self, tensor: str) -> str:
        return tensor.replace("midlayer.", "layers.0.")

    def flat_checkpoint(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target: Pretrained
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        fields, maps = flat_parts(self.layout, self.config, target.config, vocabulary)
        return fields, renamed | maps

    def speculators_fields(self) -> dict[str, Any]:
        taps = {TAPS: list(self.layout.taps), NESTED: {_TAP_COUNT: len(self.layout.taps)}}  # Or vLLM expects three.
        return self.layout.variants | taps | {"architectures": ["Eagle3DraftModel"]}

    def gguf_metadata(self, target: Pretrained) -> tuple[str, dict[str, Any]]:
        own = {name: self.layout.variants[name] for name in ("norm_before_residual", "norm_before_fc")}
        own |= {"target_hidden_size": target.config.hidden_size, "target_layers": list(self.layout.taps)}
        return "eagle3", {f"eagle3.{key}": value for key, value in own.items()}
