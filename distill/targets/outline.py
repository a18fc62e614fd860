"""Builds a checkpoint's model on the meta device from its config alone, so that its sizes can be counted."""

import copy
import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizer,
)

from distill.targets.pretrained import Pretrained

# About one token of a trained tokenizer each: a short word, a few digits, or any other character.
_PIECES = re.compile(r" ?[A-Za-z]{1,8}|\d{1,2}|\s+|.", re.DOTALL)


@dataclass(frozen=True)
class Outline(Pretrained):
    """Names a checkpoint whose weights are never read, and which need not have a tokenizer."""

    @staticmethod
    def of(pretrained: Pretrained) -> "Outline":
        return Outline(pretrained.name, pretrained.revision, pretrained.trust_remote_code, pretrained.adapters)

    @cached_property
    def has_tokenizer(self) -> bool:
        return any(map(self._tokenizer_owner.file, ("tokenizer_config.json", "tokenizer.json")))

    @cached_property
    def tokenizer(self) -> Any:
        return super().tokenizer if self.has_tokenizer else _RoughTokenizer(self.config.vocab_size)

    @cached_property
    def fingerprint(self) -> str:
        return "outline"

    def load(
        self,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str = "cpu",
        attention: str | None = None,
        whole: bool = False,
        **options: Any,
    ) -> Any:
        """Build the model with plain weights on the meta device, whatever `device` is."""
        config = copy.deepcopy(self.whole_config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        whole = self._is_wrapper and (whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
        loader = AutoModelForImageTextToText if whole else AutoModelForCausalLM
        with self.reading(), torch.device("meta"):
            model = loader.from_config(
                config,
                dtype=torch.bfloat16 if isinstance(dtype, str) else dtype,
                attn_implementation=attention,
                trust_remote_code=self.trust_remote_code,
            )
        return model.eval()


class _RoughTokenizer(PreTrainedTokenizer):
    """Cuts text into about as many tokens as a trained tokenizer would. Equal pieces get equal ids."""

    def __init__(self, size: int) -> None:
        self._size = size
        super().__init__()

    @property
    def vocab_size(self) -> int:
        return self._size

    def __len__(self) -> int:
        return self._size

    def get_vocab(self) -> dict[str, int]:
        return {}

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        return _PIECES.findall(text)

    def _convert_token_to_id(self, token: str) -> int:
        return zlib.crc32(token.encode(errors="replace")) % self._size

    def _convert_id_to_token(self, index: int) -> str:
        return "?"
