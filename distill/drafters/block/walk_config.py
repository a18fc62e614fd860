"""Describes the sizes that a walking drafter adds to DFlash, and writes them into its config.json."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from distill import require
from distill.drafters.block.config import BlockLayout, BlockTraits
from distill.targets import Pretrained


@dataclass(frozen=True)
class WalkSizes(ABC):
    """Holds a family's own sizes, under the names that its recipe and its config.json both use."""

    top_k_name: ClassVar[str]  # The field that counts a slot's candidates.

    @property
    def top_k(self) -> int:
        return getattr(self, self.top_k_name)

    @classmethod
    def take(cls, pretrained: Pretrained, fields: dict[str, Any]) -> Any:
        """Move the sizes out of a draft's `fields`, and refuse a config that lacks any."""
        names = asdict(cls())
        missing = [name for name in names if fields.get(name) is None]
        require(not missing, f"The config.json of {pretrained.name} lacks {', '.join(missing)}.")
        sizes = cls(**{name: fields.pop(name) for name in names})
        sizes.require_positive(f"In {pretrained.name}, ")
        return sizes

    def require_positive(self, owner: str) -> None:
        for name, value in asdict(self).items():
            require(type(value) is int and value >= 1, f"{owner}{name} is {value}; use 1 or more.")

    def require_fit(self, owner: str, hidden_size: int, tokens: int) -> None:
        """Refuse sizes that do not suit a draft of this width and vocabulary. `owner` goes before a size's name."""
        self.require_width(owner, hidden_size)
        fault = f"{owner}{self.top_k_name} is {self.top_k}"
        require(self.top_k <= tokens, f"{fault}; use at most the draft's {tokens} tokens.")

    @abstractmethod
    def require_width(self, owner: str, hidden_size: int) -> None:
        """Refuse sizes that do not suit a draft of this width."""


@dataclass(frozen=True, kw_only=True)
class WalkLayout(BlockLayout):
    sizes: Any  # The family's `WalkSizes`.

    architecture: ClassVar[str]

    def heads(self) -> dict[str, Any]:
        return asdict(self.sizes)

    def fields(self, target_layers: int) -> dict[str, Any]:
        fields = BlockLayout(self.taps, self.mask_token, self.block_size, causal=self.causal).fields(target_layers)
        own = self.heads() | ({"sample_from_anchor": True} if self.from_anchor else {})
        return fields | {"architectures": [self.architecture], "dflash_config": fields["dflash_config"] | own}


class WalkTraits(BlockTraits):
    def to_speculators(self) -> dict[str, Any]:
        fix = "set drafter.vocab_size=null"
        require(not self.reduced, f"The speculators layout has no {self.family} with a reduced vocabulary; {fix}.")
        return super().to_speculators() | {"architectures": [self.layout.architecture]}
