"""Reads and writes the config.json of DSpine, and translates it for each export."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from transformers import Qwen3Config

from distill import UserError, require
from distill.drafters.block.config import BlockLayout, block_fields, parse_layout
from distill.drafters.block.dspine.published import translate_fields, translate_tensors
from distill.drafters.block.walk_config import WalkLayout, WalkSizes, WalkTraits
from distill.drafters.checkpoint import NESTED, refuse_options
from distill.drafters.traits import GgufDraft
from distill.targets import Pretrained

_TRANSFER_DIM = 1024  # Of the published drafts.
_EPS = "transfer_space_eps"


@dataclass(frozen=True)
class DspineSizes(WalkSizes):
    """Holds the sizes that DSpine adds, under the names that the recipe and config.json both use."""

    top_k_name = "transition_top_k"

    transfer_dim: int = 0  # 0 until `for_width` has chosen it.
    message_dim: int = 512
    transition_top_k: int = 16

    def for_width(self, hidden_size: int) -> Self:
        return replace(self, transfer_dim=self.transfer_dim or min(_TRANSFER_DIM, hidden_size))

    def require_width(self, owner: str, hidden_size: int) -> None:
        size = self.transfer_dim
        require(size <= hidden_size, f"{owner}transfer_dim is {size}; use at most the hidden size, {hidden_size}.")


@dataclass(frozen=True, kw_only=True)
class DspineLayout(WalkLayout):
    eps: float = 1e-6  # Added to the lengths by which a state and its feature are divided.

    architecture = "DSpineDraftModel"

    @property
    def family(self) -> str:
        return "dspine"

    def heads(self) -> dict[str, Any]:
        return super().heads() | {_EPS: self.eps}

    def fields(self, target_layers: int) -> dict[str, Any]:
        # The block's size stays out of `dflash_config`, where vLLM would take it as the only depth that it may serve.
        fields = super().fields(target_layers)
        causal = {} if self.causal is None else {"causal": self.causal}
        return fields | {"dflash_config": fields["dflash_config"] | causal}


def read_layout(pretrained: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    """Read a DSpine config.json in any layout, and refuse what is not implemented or does not fit the target."""
    fields = translate_fields(pretrained, block_fields(pretrained))
    sizes = DspineSizes.take(pretrained, fields)
    owner = f"In {pretrained.name}, "
    eps = fields.pop(_EPS, DspineLayout.eps)
    require(isinstance(eps, int | float) and eps >= 0, f"{owner}{_EPS} is {eps}; use 0 or more.")
    others = {"a Markov head": fields.get("markov_rank"), "sample_from_anchor": fields.get("sample_from_anchor")}
    refuse_options(pretrained, others)
    config, layout = parse_layout(pretrained, target, fields)
    sizes.require_fit(owner, config.hidden_size, fields.get("draft_vocab_size") or config.vocab_size)
    return config, DspineLayout(**vars(layout), sizes=sizes, eps=eps)


class DspineTraits(WalkTraits):
    def rename_tensors(self, pretrained: Pretrained, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return translate_tensors(pretrained, tensors, layers=self.config.num_hidden_layers)

    def to_speculators(self) -> dict[str, Any]:
        is_causal = all(self.layout.causal_layers(self.config))
        require(is_causal, "The speculators layout has only causal dspine drafts. Set format=native.")
        # That layout's reader makes a DSpine causal by itself, so DFlash's limit on causal layers does not apply.
        both_ways = replace(self, layout=replace(self.layout, causal=False))
        fields = WalkTraits.to_speculators(both_ways) | {"sliding_window_non_causal": False}
        # At the top level, vLLM would take the block's size as the only depth that it may serve.
        fields[NESTED] = {"is_causal": True, "block_size": fields.pop("block_size")}
        return fields

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft:
        raise UserError("GGUF has no dspine family. Set format=native, and serve it with vLLM.")
