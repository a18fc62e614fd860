"""Reads and writes the config.json of DFlash2, and translates it for each export."""

from dataclasses import asdict, dataclass

from transformers import Qwen3Config

from distill import require
from distill.drafters.block.config import BlockLayout, block_fields, parse_layout
from distill.drafters.block.walk_config import WalkLayout, WalkSizes, WalkTraits
from distill.drafters.checkpoint import refuse_options
from distill.drafters.traits import GgufDraft
from distill.targets import Pretrained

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
class Dflash2Sizes(WalkSizes):
    """Holds the sizes that DFlash2 adds, under the names that the recipe, config.json and GGUF all use."""

    top_k_name = "selector_top_k"

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    def require_width(self, owner: str, hidden_size: int) -> None:
        group = self.conv_group_size
        fix = f"use a divisor of the hidden size, {hidden_size}"
        require(hidden_size % group == 0, f"{owner}conv_group_size is {group}; {fix}.")


class Dflash2Layout(WalkLayout):
    architecture = "DFlash2DraftModel"

    @property
    def family(self) -> str:
        return "dflash2"


def read_layout(pretrained: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    """Read a DFlash2 config.json in either layout, and refuse what is not implemented or does not fit the target."""
    fields = block_fields(pretrained)
    if "speculators_model_type" in fields:  # The defaults of speculators' own class.
        fields = asdict(Dflash2Sizes()) | {"sliding_window_non_causal": True} | fields
    sizes = Dflash2Sizes.take(pretrained, fields)
    owner = f"In {pretrained.name}, "
    scales = {name: fields.pop(name, None) not in (None, 1) for name in _SCALES}
    refuse_options(pretrained, scales | {"a Markov head beside the selector": fields.get("markov_rank")})
    config, layout = parse_layout(pretrained, target, fields)
    sizes.require_fit(owner, config.hidden_size, fields.get("draft_vocab_size") or config.vocab_size)
    return config, Dflash2Layout(**vars(layout), sizes=sizes)


class Dflash2Traits(WalkTraits):
    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        block = super().to_gguf(pretrained, target)
        sizes = {f"{block.architecture}.{name}": value for name, value in self.layout.heads().items()}
        convolutions = {
            f"layers.{layer}.{ours}": f"blk.{layer}.{theirs}"
            for layer in range(self.config.num_hidden_layers)
            for ours, theirs in _GGUF_CONVOLUTION.items()
        }
        return GgufDraft(block.architecture, block.metadata | sizes, {**block.names, **_GGUF_SELECTOR, **convolutions})
