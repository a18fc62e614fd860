"""Reads and writes the config.json of DFlash2, and translates it for each export."""

from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import Qwen3Config

from distill import require
from distill.drafters.block.config import BlockLayout, BlockTraits, block_fields, parse_layout
from distill.drafters.checkpoint import refuse_options
from distill.drafters.traits import GgufDraft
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
class Dflash2Sizes:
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
    sizes: Dflash2Sizes = field(default_factory=Dflash2Sizes)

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
    usual = asdict(Dflash2Sizes())
    if "speculators_model_type" in fields:  # The defaults of speculators' own class.
        fields = usual | {"sliding_window_non_causal": True} | fields
    missing = [name for name in usual if fields.get(name) is None]
    require(not missing, f"The config.json of {pretrained.name} lacks {', '.join(missing)}.")
    sizes = Dflash2Sizes(**{name: fields.pop(name) for name in usual})
    owner = f"In {pretrained.name}, "
    scales = {name: fields.pop(name, None) not in (None, 1) for name in _SCALES}
    refuse_options(pretrained, scales | {"a Markov head beside the selector": fields.get("markov_rank")})
    config, layout = parse_layout(pretrained, target, fields)
    sizes.require_positive(owner)
    sizes.require_fit(owner, config.hidden_size, fields.get("draft_vocab_size") or config.vocab_size)
    return config, Dflash2Layout(**vars(layout), sizes=sizes)


class Dflash2Traits(BlockTraits):
    def to_speculators(self) -> dict[str, Any]:
        fix = "set drafter.vocab_size=null"
        require(not self.reduced, f"The speculators layout has no dflash2 with a reduced vocabulary; {fix}.")
        return super().to_speculators() | {"architectures": [ARCHITECTURE]}

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        block = super().to_gguf(pretrained, target)
        sizes = {f"{block.architecture}.{name}": value for name, value in self.layout.heads().items()}
        convolutions = {
            f"layers.{layer}.{ours}": f"blk.{layer}.{theirs}"
            for layer in range(self.config.num_hidden_layers)
            for ours, theirs in _GGUF_CONVOLUTION.items()
        }
        return GgufDraft(block.architecture, block.metadata | sizes, {**block.names, **_GGUF_SELECTOR, **convolutions})
