"""Defines a row of an engine's table of families, and the rules that several engines share.

A rule yields a phrase for each limit that applies to a draft. It may read the `layout` of the family that it is for.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from distill.drafters.traits import Traits
from distill.targets import Pretrained
from distill.targets.pretrained import attention_sizes, layer_configs

# Types of target whose layers every engine lets a draft read, and common ones where none does.
OPEN_TARGETS = (
    *("llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss", "gemma4_text"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)
CLOSED_TARGETS = ("gemma2", "olmo2", "gpt2")
_FULL_VOCABULARY = "set drafter.vocab_size=null"

Refusal = Callable[[Any, Pretrained], Iterable[str]]  # From the draft's traits and the target.
Ignoring = Callable[[Any, int], Iterable[str]]  # From the draft's traits and the depth.


@dataclass(frozen=True)
class Family:
    """Says how one engine serves one family of drafts."""

    method: str  # The engine's name for it.
    refuses: tuple[Refusal, ...] = ()  # Each phrase completes "It cannot serve ...".
    ignores: tuple[Ignoring, ...] = ()  # What it silently computes in another way. Each completes "It ignores ...".
    shared_tables: tuple[str, ...] = ()  # Those that it takes from the target, whatever the draft holds.
    quantises: bool = True  # Whether the draft still computes rightly in the engine's other `dtypes`.
    # From the draft's traits, its files and the target: whether it misreads those files, but not a flat export of them.
    misreads: Callable[[Any, Pretrained, Pretrained], bool] | None = None


@dataclass(frozen=True)
class EngineLimits:
    refused: list[str]  # Each completes "The engine cannot serve ...".
    ignored: list[str]  # Each completes "The engine ignores ...".


class Taps(NamedTuple):
    """Lists the model types whose layers an engine is known to give a draft, and known not to."""

    open: tuple[str, ...]
    closed: tuple[str, ...]

    def hides(self, target: Pretrained) -> bool:
        """The engine's class for the whole model decides, so a vision-language model can hide an open text model."""
        kind = target.whole_config.model_type
        return kind in self.closed or (kind not in self.open and target.config.model_type in self.closed)


@dataclass(frozen=True)
class Host:
    """Describes the server that a draft is to join."""

    model: Pretrained  # The target, or the copy of it that is served.
    devices: int = 1  # Each layer's heads are split among them.


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """Says how our own loop will decode with a draft, which an engine may not follow."""

    depth: int
    samples: bool = False
    tree_nodes: bool = False
    min_confidence: bool = False
    block_verification: bool = False


def refuse_reduced(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.reduced:
        yield f"{draft.family} with a reduced vocabulary; {_FULL_VOCABULARY}"


def refuse_qwen3_layer(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.config and draft.config.model_type != "llama":
        yield "EAGLE-3 on a Qwen3 layer"


def refuse_no_markov_head(draft: Traits, target: Pretrained) -> Iterator[str]:
    if not draft.layout.markov_rank:
        yield "dspark with no Markov head"


def refuse_from_anchor(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.layout.from_anchor:
        yield "a dflash2 that predicts from the anchor's slot"


def refuse_other_vocab_size(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.config and draft.config.vocab_size != target.config.vocab_size:
        yield "a draft with another vocab_size than the target's; train it with drafter=lm, which pads it"


def refuse_unsplit_heads(draft: Traits, target: Pretrained, devices: int) -> Iterator[str]:
    """Refuse a draft whose heads cannot be split among the server's devices. No engine keeps a draft on one of them."""
    if devices == 1:
        return
    heads, kv_heads, _ = attention_sizes(layer_configs(draft.config or target.config)[0])
    are_keys_split = kv_heads % devices == 0 or devices % kv_heads == 0
    if heads % devices or not are_keys_split:
        fix = "choose a draft whose heads they divide, or a tensor parallel size in serve.args that does"
        yield f"a draft with {heads} heads and {kv_heads} key-value heads on {devices} devices; {fix}"


def ignore_reduced(draft: Traits, depth: int) -> Iterator[str]:
    if draft.reduced:
        yield f"the reduced vocabulary; {_FULL_VOCABULARY}"


def ignore_depths_past_block(draft: Traits, depth: int) -> Iterator[str]:
    if draft.max_depth is not None and depth > draft.max_depth:
        yield f"depths above the block's {draft.max_depth}; lower eval.depths"


def causal_layers(draft: Traits) -> list[bool]:
    """Return which layers of a block drafter are causal. One that is only planned has no config, and none."""
    return draft.layout.causal_layers(draft.config) if draft.config else []
