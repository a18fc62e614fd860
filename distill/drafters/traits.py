"""Defines what a family tells the engines, the exports, the plan and the model card about one of its drafts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from distill import UserError
from distill.targets import Pretrained

Rules = Mapping[str, object]  # Phrases, each with a value that is true if the phrase applies.
FULL_VOCABULARY = "; set drafter.vocab_size=null"


@dataclass(frozen=True)
class Traits:
    """Describes a draft without reading its weights. A family subclasses it; the defaults fit no engine."""

    family: str
    reduced: bool = False  # It proposes only some of the target's tokens.
    config: Any = None  # The transformers config of its decoder, where that is known.
    layout: Any = None  # The family's own record of its taps and options.

    standalone: ClassVar[bool] = False  # It is an ordinary language model, and reads none of the target's layers.
    parallel: ClassVar[bool] = False  # It drafts all its tokens in one pass.
    native: ClassVar[bool] = False  # It is a part of the target's own architecture.
    extra_files: ClassVar[tuple[str, ...]] = ()  # Files beside its config and weights that belong to it.
    gguf_names: ClassVar[Mapping[str, str]] = {}  # llama.cpp's names for modules that a plain decoder lacks.

    @property
    def methods(self) -> Mapping[str, str]:
        """Map each engine that serves the family to that engine's name for it."""
        return {}

    @property
    def max_depth(self) -> int | None:
        """Return the deepest proposal that the draft was built for, if it has such a limit."""
        return None

    def refused(self, engine: str, target: Pretrained) -> Rules:
        """List what stops an engine from serving this draft. Each phrase completes "It cannot serve ..."."""
        return {}

    def ignored(self, engine: str, target: Pretrained, depth: int) -> Rules:
        """List what an engine would silently compute in another way. Each phrase completes "It ignores ..."."""
        return {}

    def is_misread(self, engine: str, pretrained: Pretrained, target: Pretrained) -> bool:
        """Return whether an engine would misread the draft's own files, but not a native export of them."""
        return False

    def engine_options(self, engine: str, depth: int) -> dict[str, str]:
        """Return the options that replace an engine's usual ones for this family, if any."""
        return {}

    def after_training(self, target: Pretrained) -> Self:
        """Describe the draft that training would save, if it started from this one."""
        return self

    def standard_name(self, tensor: str) -> str:
        """Translate the name of a saved tensor to transformers' convention, such as `layers.0.mlp.up_proj.weight`."""
        return tensor

    def gguf_name(self, tensor: str) -> str | None:
        """Return llama.cpp's whole name for a tensor that `gguf_names` cannot cover, such as one in every layer."""
        return None

    def flat_checkpoint(
        self, tensors: dict[str, Tensor], vocabulary: Tensor, target: Pretrained
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the config fields and the tensors of the flat layout. Only a draft with a `layout` is asked."""
        raise NotImplementedError

    def speculators_fields(self) -> dict[str, Any]:
        """Return the family's fields of config.json in the layout of the speculators library.

        Those under the key of the decoder's nested config are added to that config.
        """
        raise UserError(f"The speculators layout has no {self.family} family. Engines load that draft as it is.")

    def gguf_metadata(self, target: Pretrained) -> tuple[str, dict[str, Any]] | None:
        """Return llama.cpp's name for the architecture and its own metadata, or None for an ordinary model."""
        return None

    def gguf_contents(self, pretrained: Pretrained) -> tuple[str, dict[str, Any], Iterator[tuple[str, Tensor]]]:
        """Return the architecture, all metadata but the tokenizer's, and the tensors. Only a `native` one is asked."""
        raise NotImplementedError
