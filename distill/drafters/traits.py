"""Defines what a family tells the engines, the exports, the plan and the model card about one of its drafts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from distill import UserError
from distill.targets import Pretrained


@dataclass(frozen=True)
class GgufDraft:
    """Describes a draft to llama.cpp, as far as it differs from a plain decoder."""

    architecture: str
    metadata: dict[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's, for modules or else for whole tensors.
    # For a draft that is no plain decoder at all: yields every tensor under its llama.cpp name.
    # `metadata` is then complete too, but for the tokenizer's.
    tensors: Callable[[], Iterator[tuple[str, Tensor]]] | None = None


@dataclass(frozen=True)
class Traits:
    """Describes a draft without reading its weights. A family subclasses it; the defaults fit no engine."""

    family: str
    reduced: bool = False  # It proposes only some of the target's tokens.
    config: Any = None  # The transformers config of its decoder, where that is known.
    layout: Any = None  # The family's own record of its taps and options.

    # For a user's own family: each engine that serves it, with that engine's name for it.
    # The shipped families leave this empty, and stand in each engine's table.
    methods: ClassVar[Mapping[str, str]] = {}
    standalone: ClassVar[bool] = False  # It is an ordinary language model, and reads none of the target's layers.
    parallel: ClassVar[bool] = False  # It drafts all its tokens in one pass.
    native: ClassVar[bool] = False  # It is the target's own MTP head.
    extra_files: ClassVar[tuple[str, ...]] = ()  # Files beside its config and weights that belong to it.

    @property
    def max_depth(self) -> int | None:
        """Return the deepest proposal that the draft was built for, if it has such a limit."""
        return None

    def rename_tensors(self, pretrained: Pretrained, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of a draft in these files under the family's own names, where trainers differ in them."""
        return tensors

    def to_flat(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target_config: Any
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the family's fields of config.json and the tensors in the flat layout, to save or to export.

        Only a draft with a `layout` is asked.
        """
        raise NotImplementedError

    def to_speculators(self) -> dict[str, Any]:
        """Return the family's fields of config.json in the layout of the speculators library.

        Those under the key of the decoder's nested config are added to that config.
        """
        raise UserError(f"The speculators layout has no {self.family} family. Engines load that draft as it is.")

    def to_gguf(self, pretrained: Pretrained, target: Pretrained) -> GgufDraft | None:
        """Describe the draft in these files to llama.cpp, or return None for an ordinary language model."""
        return None
