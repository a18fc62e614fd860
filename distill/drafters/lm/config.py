"""Says how each engine serves a standalone draft."""

import copy
from dataclasses import replace
from typing import ClassVar, Self

from distill.drafters import FULL_VOCABULARY, Rules, Traits
from distill.targets import Pretrained

VOCABULARY_FILE = "draft_vocabulary.json"


class LmTraits(Traits):
    standalone = True
    extra_files = (VOCABULARY_FILE,)
    methods: ClassVar = {
        "vllm": "draft_model",
        "sglang": "STANDALONE",
        "llama.cpp": "draft-simple",
        "transformers": "assistant",
    }

    def refused(self, engine: str, target: Pretrained) -> Rules:
        differs = engine in ("vllm", "sglang") and self.config and self.config.vocab_size != target.config.vocab_size
        return {"a draft with another vocab_size than the target's; train it with drafter=lm, which pads it": differs}

    def ignored(self, engine: str, target: Pretrained, depth: int) -> Rules:
        rules = {f"the reduced vocabulary{FULL_VOCABULARY}": self.reduced}
        return rules | {"the prompt's first token in a standalone draft": engine == "sglang"}

    def after_training(self, target: Pretrained) -> Self:
        padded = copy.copy(self.config)
        padded.vocab_size = target.config.vocab_size
        return replace(self, config=padded)
