"""Reads and writes the config.json of DFlash2, and says what it means for each engine and export."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import Qwen3Config

from distill import require
from distill.drafters import FULL_VOCABULARY, Rules
from distill.drafters.block.config import BlockLayout, BlockTraits, block_fields, parse_layout
from distill.drafters.checkpoint import refuse_options
from distill.targets import Pretrained

ARCHITECTURE = "DFlash2DraftModel"
_SCALES = ("output_multiplier", "input_embedding_scale")  # Implemented only at 1.
_GGUF_SELECTOR = {
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
}
_GGUF_CONVOLUTION = {
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes that DFlash2 adds, under the names that the recipe, config.json and GGUF all use."""

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    def require_positive(self, owner: str) -> None:
        for name, value in asdict(self).items():
            require(type(value) is int and value >= 1, f"{owner}{name} is {value}; use 1 or more.")

    def require_fit(self, owner: str, hidden_size: int, tokens: int) -> None:
        """Refuse sizes that do not suit a draft of this width and vocabulary. `owner` goes before a size's name."""
        group = self.conv_group_size
        top_k = self.selector_top_k
        fix = f"use a divisor of the hidden size, {hidden_size}"
        require(hidden_size % group == 0, f"{owner}conv_group_size is {group}; {fix}.")
        require(top_k <= tokens, f"{owner}selector_top_k is {top_k}; use at most the draft's {tokens} tokens.")


@dataclass(frozen=True)
class Dflash2Layout(BlockLayout):
    sizes: Sizes = field(default_factory=Sizes)

    @property
    def family(self) -> str:
        return "dflash2"

    def heads(self) -> dict[str, Any]:
        return asdict(self.sizes)

    def fields(self, target_layers: int) -> dict[str, Any]:
        fields = BlockLayout(self.taps, self.mask_token, self.block_size, causal=self.causal).fields(target_layers)
        own = self.heads() | ({"sample_from_anchor": True} if self.from_anchor else {})
        return fields | {"architectures": [ARCHITECTURE], "dflash_config": fields["dflash_config"] | own}


def read_layout(pretrained: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    """Read a DFlash2 config.json in either layout, and refuse what is not implemented or does not fit the target."""
    fields = block_fields(pretrained)
    usual = asdict(Sizes())
    if "speculators_model_type" in fields:  # The defaults of speculators' own class.
        fields = usual | {"sliding_window_non_causal": True} | fields
    missing = [name for name in usual if fields.get(name) is None]
    require(not missing, f"The config.json of {pretrained.name} lacks {', '.join(missing)}.")
    sizes = Sizes(**{name: fields.pop(name) for name in usual})
    owner = f"In {pretrained.name}, "
    scales = {name: fields.pop(name, None) not in (None, 1) for name in _SCALES}
    refuse_options(pretrained, scales | {"a Markov head beside the selector": fields.get("markov_rank")})
    config, layout = parse_layout(pretrained, target, fields)
    sizes.require_positive(owner)
    sizes.require_fit(owner, config.hidden_size, fields.get("draft_vocab_size") or config.vocab_size)
    return config, Dflash2Layout(**vars(layout), sizes=sizes)


class Dflash2Traits(BlockTraits):
    @property
    def methods(self) -> dict[str, str]:
        # vLLM and SGLang tell it from DFlash by the architecture in its config.
        return {"vllm": "dflash", "sglang": "DFLASH", "llama.cpp": "draft-dflash2"}

    def refused(self, engine: str, target: Pretrained) -> Rules:
        # llama.cpp returns a slot's candidates and all their pairs' scores in one row of the hidden size.
        top_k = self.layout.sizes.selector_top_k
        size = target.config.hidden_size
        widest = max((k for k in range(1, top_k + 1) if k * (k + 1) <= size), default=1)
        too_many = f"{top_k} candidates at a hidden size of {size}; set drafter.selector_top_k={widest}"
        return {
            **super().refused(engine, target),
            # vLLM would take the candidates' rows in the reduced head for the target's ids.
            f"dflash2 with a reduced vocabulary{FULL_VOCABULARY}": self.reduced and engine == "vllm",
            "a dflash2 that predicts from the anchor's slot": self.layout.from_anchor and engine != "vllm",
            too_many: engine == "llama.cpp" and widest < top_k,
        }

    def ignored(self, engine: str, target: Pretrained, depth: int) -> Rules:
        uses_targets_head = self.reduced and engine == "sglang"
        return {**super().ignored(engine, target, depth), f"the reduced vocabulary{FULL_VOCABULARY}": uses_targets_head}

    def speculators_fields(self) -> dict[str, Any]:
        require(not self.reduced, f"The speculators layout has no dflash2 with a reduced vocabulary{FULL_VOCABULARY}.")
        return super().speculators_fields() | {"architectures": [ARCHITECTURE]}

    def gguf_name(self, tensor: str) -> str | None:
        if (found := re.fullmatch(r"layers\.(\d+)\.(.+)", tensor)) and found[2] in _GGUF_CONVOLUTION:
            return f"blk.{found[1]}.{_GGUF_CONVOLUTION[found[2]]}"
        return _GGUF_SELECTOR.get(tensor)

    def gguf_metadata(self, target: Pretrained) -> tuple[str, dict[str, Any]]:
        architecture, own = super().gguf_metadata(target)
        return architecture, own | {f"{architecture}.{name}": value for name, value in self.layout.heads().items()}
