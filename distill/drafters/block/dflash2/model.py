"""Implements DFlash2, which walks a block by a low-rank score of each pair of tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import Qwen3Config

from distill.drafters.block.dflash2.config import Dflash2Layout, Dflash2Traits, read_layout
from distill.drafters.block.dflash2.convolution import ConvolvedLayer
from distill.drafters.block.dflash2.selector import Selector
from distill.drafters.block.walk import WalkingBlock
from distill.drafters.checkpoint import is_reduced
from distill.drafters.fits import regress, size_of
from distill.targets import Ends, Pretrained

_SUCCESSORS = "candidate_selector.successor_codebook"
_GATE_RIDGE = 10.0  # So large that the gate reads little but the states' mean.


class Dflash2(WalkingBlock):
    """Adds the convolutions and the selector to DFlash. Unless written, both leave its greedy proposals unchanged."""

    layout: Dflash2Layout
    read_layout = staticmethod(read_layout)

    def __init__(self, config: Qwen3Config, target: Ends, layout: Dflash2Layout, vocabulary: Tensor) -> None:
        super().__init__(config, target, layout, vocabulary)
        self.candidate_selector = Selector(
            config.hidden_size,
            target_tokens=target.vocab_size,
            draft_tokens=len(vocabulary),
            rank=layout.sizes.selector_rank,
        )

    def new_layer(self, index: int) -> nn.Module:
        sizes = self.layout.sizes
        return ConvolvedLayer(self.config, index, kernel_size=sizes.conv_kernel_size, group_size=sizes.conv_group_size)

    def pass_anchor_on(self) -> bool:
        if self.layout.sizes.conv_kernel_size == 1:
            return super().pass_anchor_on()
        self.get_parameter("layers.0.attention_conv.base_kernel")[0, 1] = 1
        return True

    @property
    def bigram_rank(self) -> int:
        return self.layout.sizes.selector_rank

    def start_from_bigrams(self, previous: Tensor, following: Tensor, *, final: Tensor) -> None:
        selector = self.candidate_selector
        rank = previous.shape[1]
        selector.predecessor_codebook[:, :rank] = previous
        selector.successor_codebook[:, :rank] = following
        # The gate has no bias, so it reads what all of the target's states share, which the draft's soon will too.
        states = final * size_of(self.norm.weight) / size_of(final)
        selector.hidden_projection.weight[:rank] = regress(states, states.new_ones(len(states), 1), _GATE_RIDGE).T

    def prepare_scores(self, states: Tensor, candidates: Tensor, logits: Tensor) -> Sequence[Tensor]:
        return self.candidate_selector.prepare(states, candidates, logits)

    def scores(self, prepared: Sequence[Tensor], previous_tokens: Tensor) -> Tensor:
        return self.candidate_selector.scores(prepared, previous_tokens)

    def change_vocabulary(self, vocabulary: Tensor, target: Ends) -> None:
        self.candidate_selector.change_vocabulary(self.vocabulary, vocabulary)
        super().change_vocabulary(vocabulary, target)

    def saved_tensors(self) -> dict[str, Tensor]:
        tensors = super().saved_tensors()
        # The engines index both codebooks by the target's ids, whatever the draft's vocabulary.
        rows = tensors[_SUCCESSORS].new_zeros(self.target_vocab_size, self.layout.sizes.selector_rank)
        return tensors | {_SUCCESSORS: rows.index_copy_(0, self.vocabulary, tensors[_SUCCESSORS])}

    def load_saved(self, tensors: dict[str, Tensor], pretrained: Pretrained) -> None:
        others = {name: tensors[name] for name in tensors if name != _SUCCESSORS}
        rows = tensors.get(_SUCCESSORS)
        if rows is not None and rows.shape[:1] == (self.target_vocab_size,):  # Otherwise it is reported as misshapen.
            others[_SUCCESSORS] = rows[self.vocabulary.to(rows.device)]
        super().load_saved(others, pretrained)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return any("dflash2" in name.lower() for name in config.get("architectures") or ())

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> Dflash2Traits:
        config, layout = read_layout(pretrained, target)
        return Dflash2Traits(layout.family, reduced=is_reduced(pretrained, target), config=config, layout=layout)
