"""Defines a part of the proof, its two sizes, and the random targets that most parts share."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bench.standin.shapes import TARGETS, save_config
from bench.synthetic import Weightless
from conf.compose import compose_config
from conf.schema import Config
from distill.runtime import Runtime
from distill.targets import Pretrained, Target

T = TypeVar("T")
Cells = list[object]
SAMPLED = "sampling.temperature=0.7 sampling.top_p=0.8 sampling.top_k=20"

_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"head_dim": 16, "num_hidden_layers": 4, "vocab_size": 320}
_TINY_KINDS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 16},
}


@dataclass(frozen=True)
class Setup:
    folder: Path  # For the files that a part's rows share.
    is_tiny: bool  # Whether only the logic is checked.

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.is_tiny else full

    def pretrained(self, name: str, **changes: Any) -> Pretrained:
        """Return a checkpoint with no weights, with the sizes of a target in `TARGETS`."""
        tiny = _TINY | _TINY_KINDS.get(TARGETS[name]["model_type"], {})
        return Weightless(str(save_config(name, self.folder / name, **changes | self.size({}, tiny))))

    def target(self, name: str, **changes: Any) -> Target:
        return Target(self.pretrained(name, **changes), Runtime.choose("cuda"))


class Row(NamedTuple):
    group: str  # The rows of a group do the same work in different ways, of which the first is the default.
    way: str
    measure: Callable[[], Cells]  # It is pickled, and runs in a process of its own.


@dataclass(frozen=True)
class Part:
    title: str
    columns: list[str]
    rows: Callable[[Setup], list[Row]]
    compares: bool = False  # Whether the first column is a speed, by which the rows of a group compete.


def config_for(pretrained: Pretrained, overrides: str) -> Config:
    return compose_config([f"target.model={pretrained.name}", "runtime.device=cuda", *overrides.split()])


def draw_lengths(count: int, median: int, most: int, *, seed: int = 0) -> list[int]:
    """Draw lengths that spread as those of chat prompts and replies do, with a long tail."""
    draw = random.Random(seed)
    return [max(2, min(most, round(draw.lognormvariate(math.log(median), 0.9)))) for _ in range(count)]
