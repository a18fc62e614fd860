"""Holds what all drafts that read the target's features have in common.

Taps get a fixed scale and no norm. It folds into `fc`, so a saved draft needs no variant that an engine might ignore.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from distill import require
from distill.drafters.base import Corpus, Drafter, merged_copy
from distill.drafters.checkpoint import FULL, SLIDING
from distill.drafters.layers import checked_taps, max_positions
from distill.drafters.recipe import Recipe
from distill.drafters.tables import (
    EMBEDDING,
    TABLES,
    is_copy,
    mark_own_tables,
    own_tables,
    trained_for_other_weights,
)
from distill.drafters.traits import Traits
from distill.drafters.vocab import carry_head
from distill.targets import Ends, Pretrained, linear_of

_CALIBRATION_DOCUMENTS = 16
_CALIBRATION_ROWS = 1024
# Relative to the target's final state. At full size, random states give confident errors that take long to unlearn.
_FIRST_OUTPUT_SIZE = 0.125


class TapProjection(nn.Module):
    """Projects the taps to the draft's width. It is the engines' `fc`, trained on channels of unit size.

    Taps differ in size by orders of magnitude, which stalls learning, and the portable layouts have no norm
    before `fc`. A fixed scale per channel does the same job and folds into the weight on saving.
    """

    scale: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.register_buffer("scale", torch.ones(inputs))

    def forward(self, taps: Tensor) -> Tensor:
        return self.linear((taps * self.scale).to(taps.dtype))


class TappedDrafter(Drafter):
    """A draft that reads the target's taps through the projection `fc`. A new one shares the target's embedding."""

    config: Any
    norm: Any  # The last one, before the head.
    lm_head: Any  # A family that has none overrides `change_vocabulary`.

    def __init__(self, target: Ends, taps: Sequence[int], vocabulary: Tensor) -> None:
        super().__init__(target, taps, vocabulary)
        self.target_config = target.config
        self.embedding = target.embedding.weight.detach()  # Frozen, since SGLang swaps in the target's.
        self.fc = TapProjection(len(taps) * target.config.hidden_size, target.config.hidden_size)

    def norm_taps(self, taps: Tensor) -> Tensor:
        """Return the taps as `fc` reads them. A family overrides this to norm them first."""
        return taps

    @torch.no_grad()
    def calibrate(self, corpus: Corpus, new: bool) -> None:
        """Set the taps' scales from their size on some replies. Unless the draft is `new`, its output is unchanged."""
        tap_rows = []
        final_rows = []
        for document in corpus.documents[:_CALIBRATION_DOCUMENTS]:
            features = corpus.features([document])
            start = len(document.prompt) - 1
            reply = slice(start, start + _CALIBRATION_ROWS)
            tap_rows.append(self.norm_taps(features.taps)[reply].float().clone())
            final_rows.append(features.final[reply].float().clone())
        taps = torch.cat(tap_rows).square().mean(0).sqrt()
        final = torch.cat(final_rows).square().mean(0).sqrt()
        self.fc.scale.copy_(1 / taps.clamp(min=1e-2 * float(taps.median()) + 1e-8))
        if new:
            self.norm.weight.copy_(_FIRST_OUTPUT_SIZE * final)
        else:
            self.fc.linear.weight.div_(self.fc.scale)

    def differing_tables(self, target: Ends) -> set[str]:
        """Name the frozen tables in which this draft differs from the target."""
        return set() if is_copy(self.embedding, target.embedding.weight) else {EMBEDDING}

    def keep_tables(self, kept: Collection[str], target: Ends) -> None:
        """Keep these frozen tables as the draft's own, and take the target's for the others."""
        mark_own_tables(self.config, kept)
        if EMBEDDING not in kept:
            self.embedding = target.embedding.weight.detach()

    def change_vocabulary(self, vocabulary: Tensor, target: Ends) -> None:
        rows = carry_head(self.lm_head.weight, self.vocabulary, vocabulary, target_head=target.head_weight)
        self.lm_head = linear_of(rows).requires_grad_()
        self.vocabulary = vocabulary

    def saved_tensors(self) -> dict[str, Tensor]:
        """Return the weights under the engines' names, with LoRA and the taps' scales folded in."""
        tensors = merged_copy(self).state_dict()
        tensors["fc.weight"] = tensors.pop("fc.linear.weight") * tensors.pop("fc.scale")
        return tensors

    def load_saved(self, tensors: dict[str, Tensor], pretrained: Pretrained) -> None:
        """Load saved weights strictly: a lenient load would leave random ones, and a draft that is merely slow."""
        tensors = {name.replace("fc.", "fc.linear."): tensor for name, tensor in tensors.items()}
        tensors["fc.scale"] = self.fc.scale
        embedding = tensors.pop("embed_tokens.weight", self.embedding).to(self.embedding)
        require(embedding.shape == self.embedding.shape, f"In {pretrained.name}, embed_tokens.weight is misshapen.")
        if not torch.equal(embedding, self.embedding):
            self.embedding = embedding
        expected = {(name, tensor.shape) for name, tensor in self.state_dict().items()}
        found = {(name, tensor.shape) for name, tensor in tensors.items()}
        wrong = sorted({name for name, _ in expected ^ found})
        require(not wrong, f"{pretrained.name} has missing, unknown or misshapen tensors: {', '.join(wrong[:5])}.")
        self.load_state_dict(tensors)
        self.to(self.runtime.device)


def _unchanged_window(stored: dict[str, Any]) -> int | None:
    """Return the value under which a run from before `drafter.window` neither gains a window nor loses one."""
    return None if stored.get("drafter.init") else 0


def _all_shared(stored: dict[str, Any]) -> list[str] | None:
    """Return the value under which a run from before `drafter.shared_tables` has the tables that it began with."""
    return list(TABLES) if stored.get("drafter.init") else None


@dataclass
class TappedRecipe(Recipe):
    """Holds the settings that all families with taps share, and chooses the taps."""

    taps: list[int] | None = None  # The target layers whose input is read; None for `usual_taps`.
    init_layer: int | None = None  # The first of the target's layers to start from; None for random weights.
    # The tokens that the draft attends to: 0 for all, and None for the longest document if `serve.engine` serves that.
    window: int | None = field(default=None, kw_only=True, metadata={"absent": _unchanged_window})
    # With `init`: the tables that are taken from the target, even where the saved draft has its own.
    shared_tables: list[str] | None = field(default=None, kw_only=True, metadata={"absent": _all_shared})

    def __post_init__(self) -> None:
        super().__post_init__()
        is_wide = not self.window or self.window > self.depth + 1
        require(is_wide, f"drafter.window is {self.window}; use more than {self.depth + 1}, or 0 for all tokens.")
        require(self.init or not self.lora_rank, "LoRA adapts a trained draft. Set drafter.init, or lora_rank=0.")
        require(not (self.init and self.taps), "drafter.init brings its own taps. Leave drafter.taps at null.")
        require(not self.init or self.init_layer is None, "Set only one of drafter.init and drafter.init_layer.")
        are_known = set(self.shared_tables or ()) <= set(TABLES)
        require(are_known, f"drafter.shared_tables is {self.shared_tables}; choose from {', '.join(TABLES)}.")

    @property
    @abstractmethod
    def family(self) -> type[TappedDrafter]: ...

    @property
    def default_lr(self) -> float:
        return 1e-3 if self.init else 3e-3

    @abstractmethod
    def usual_taps(self, layers: int) -> list[int]:
        """Return the taps for a target of so many layers, where `taps` names none."""

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        if pretrained := self.open_init():
            return self.family.traits(pretrained, target).layout.taps
        layers = target.config.num_hidden_layers
        return checked_taps(self.usual_taps(layers) if self.taps is None else self.taps, target)

    def continued(self, draft: str) -> Self:
        return Recipe.continued(replace(self, taps=None, init_layer=None), draft)

    def keys_needing_layers(self, target: Pretrained) -> list[str]:
        return [] if self.init_layer is None else ["drafter.init_layer"]

    def apply_window(self, config: Any) -> Any:
        """Give all layers in a draft's config the sliding window of `window`, or with 0, take a saved draft's away."""
        if self.window:
            config.use_sliding_window = True
            config.sliding_window = self.window
            config.layer_types = [SLIDING] * config.num_hidden_layers
        elif self.window == 0 and self.init:
            config.use_sliding_window = False
            config.sliding_window = None
            config.layer_types = [FULL] * config.num_hidden_layers
        return config

    def warm_traits(self, saved: Traits) -> Traits:
        return replace(saved, config=self.apply_window(saved.config))

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        draft = self.family.load(pretrained, target)
        own = draft.differing_tables(target)
        if own and trained_for_other_weights(pretrained, target.pretrained):  # What it does not list is that target's.
            own &= set(own_tables(draft.config))
        draft.keep_tables(own - set(self.shared_tables or ()), target)
        draft.config.max_position_embeddings = max_positions(target.config)  # Or engines stop at its own.
        self.apply_window(draft.config)
        draft.calibrate(corpus, new=False)
        return draft
