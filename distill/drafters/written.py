"""Holds the settings of the families whose new drafts start with written attention heads."""

import copy
import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from distill import require
from distill.drafters.tapped import TappedRecipe
from distill.targets import Pretrained

_SIZE = {"absent": None, "derived": True}


@dataclass
class WrittenRecipe(TappedRecipe):
    """Sizes a new draft's layers, and says whether their heads are written."""

    _resumes = False  # A snapshot is about to replace the weights, so the heads need not be written.

    _: KW_ONLY
    copy_heads: bool = field(default=True, metadata={"absent": False})  # Start as the family's heads.py describes.
    late_taps: bool = field(default=False, metadata={"absent": False, "derived": True})  # Tap 2, 3L/4 and L-1.
    heads: int | None = field(default=None, metadata=_SIZE)  # None for as many as the target has.
    mlp_size: int | None = field(default=None, metadata=_SIZE)  # None for the target's.
    # None for one to each query head if there are copy heads, and otherwise for as many as the target has.
    kv_heads: int | None = field(default=None, metadata=_SIZE)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, size in (("heads", self.heads), ("kv_heads", self.kv_heads), ("mlp_size", self.mlp_size)):
            require(size is None or size >= 1, f"drafter.{name} is {size}; use 1 or more, or null for the target's.")
            require(not size or self.init_layer is None, f"drafter.init_layer has its own sizes. Unset drafter.{name}.")

    def for_resuming(self) -> Self:
        recipe = copy.copy(self)
        recipe._resumes = True
        return recipe

    @property
    def _has_written_heads(self) -> bool:
        return self.copy_heads and self.init_layer is None

    @property
    def writes_heads(self) -> bool:
        """Return whether `new` has to write the heads."""
        return self._has_written_heads and not self._resumes

    def usual_taps(self, layers: int) -> list[int]:
        return [2, 3 * layers // 4, layers - 1] if self.late_taps and layers >= 7 else self.published_taps(layers)

    @abstractmethod
    def published_taps(self, layers: int) -> list[int]:
        """Return the taps that the family's authors take from a target of so many layers."""

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        if self.kv_heads and not self.init:
            heads = self.layer_settings(target.config)["num_attention_heads"]
            require(heads % self.kv_heads == 0, f"drafter.kv_heads is {self.kv_heads}; it must divide {heads} heads.")
        return super().feature_layers(target)

    def usual_heads(self, most: int, width: int) -> int:
        """Return the query heads of a draft for a target that has `most`, where `heads` names no number."""
        return most

    def layer_settings(self, target: Any) -> dict[str, Any]:
        settings = super().layer_settings(target)
        heads = self.heads or self.usual_heads(settings["num_attention_heads"], settings["hidden_size"])
        return settings | {
            "num_attention_heads": heads,
            "num_key_value_heads": self.kv_heads
            or (heads if self._has_written_heads else math.gcd(heads, settings["num_key_value_heads"])),
            "intermediate_size": self.mlp_size or settings["intermediate_size"],
        }
