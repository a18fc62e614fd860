"""What each engine cannot serve, and what it would pass over in silence. docs/serving.md has the versions."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import Any

from transformers import Qwen3Config

from conf.schema import Config
from distill.drafters.block_config import BlockLayout
from distill.drafters.eagle3_config import Eagle3Layout
from distill.drafters.layers import decoder_settings
from distill.drafters.saved import Traits, planned_traits
from distill.errors import require
from distill.pretrained import Pretrained

log = logging.getLogger(__name__)

FAMILIES = {
    "vllm": ("lm", "eagle3", "dflash", "dspark"),
    "sglang": ("lm", "eagle3", "dflash", "dspark"),
    "llama.cpp": ("lm", "eagle3", "dflash", "dspark"),
    "transformers": ("lm", "dflash"),
}
GGUF_MODELS = ("llama", "mistral", "qwen2", "qwen3")
# Targets whose layers an engine's source gives a draft access to, and common ones where it does not.
_LLAMAS = ("llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss", "gemma4_text")
_CLOSED = ("gemma2", "olmo2", "gpt2")
_CLOSED_TO_SGLANG = (*_CLOSED, "cohere", "granite", "mixtral", "glm4", "phi", "gemma", "smollm3")
_TAPPED = {
    "vllm": ((*_LLAMAS, "qwen2", "phi3", "granite", "deepseek_v3"), (*_CLOSED, "gemma3_text")),
    "llama.cpp": (
        (*_LLAMAS, "mixtral", "granite"),
        (*_CLOSED, "qwen2", "qwen2_moe", "gemma", "gemma3_text", "phi", "phi3", "smollm3", "cohere", "glm4", "olmo3"),
    ),
    "sglang eagle3": ((*_LLAMAS, "qwen2", "qwen2_moe", "phi3", "gemma3_text", "deepseek_v3"), _CLOSED_TO_SGLANG),
    "sglang": ((*_LLAMAS, "phi3", "deepseek_v3"), (*_CLOSED_TO_SGLANG, "qwen2", "qwen2_moe", "gemma3_text")),
}
_GGUF_ROPE = {
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
}


@dataclass(frozen=True)
class Limits:
    refused: list[str]
    ignored: list[str]


def limits(engine: str, draft: Traits, target: Pretrained, depth: int) -> Limits:
    """Each entry completes the sentence "The engine cannot serve ..." or "The engine ignores ..."."""
    family, layout, kind = draft.family, draft.layout, target.config.model_type
    if family not in FAMILIES[engine]:
        return Limits([f"the {family} family; use {' or '.join(FAMILIES[engine])}"], [])
    if layout and kind in _tapped(engine, family)[1]:
        other = "eagle3" if kind in _tapped(engine, "eagle3")[0] else "lm"
        return Limits([f"{family}, which reads the layers of a {kind} target; use drafter={other}"], [])
    if target.base and engine != "transformers":
        return Limits(["an adapter as the target; merge it into its base model first"], [])
    eagle = layout if isinstance(layout, Eagle3Layout) else Eagle3Layout((1, 2, 3))
    block = layout if isinstance(layout, BlockLayout) else None
    longest = block and block.block_size - 1 + block.from_anchor
    whole = "; set drafter.vocab_size=null"
    decoder = draft.config if family == "eagle3" else None
    causal = block.causal_layers(draft.config) if block and draft.config else []
    is_short = draft.config and getattr(draft.config, "max_position_embeddings", 1 << 30) < target.context_length
    vllm_only: dict[str, object] = {
        "EAGLE-3 on a Qwen3 layer": decoder and decoder.model_type != "llama",
        "dspark with no Markov head": family == "dspark" and block and not block.markov_rank,
    }
    refused: dict[str, dict[str, object]] = {
        "sglang": {
            f"dspark with a reduced vocabulary{whole}": family == "dspark" and draft.reduced,
            "a block drafter that taps layer 0; raise drafter.taps": block and 0 in block.taps,
            "norm_before_residual, which it would skip": eagle.norm_before_residual,
            **vllm_only,
        },
        "llama.cpp": {
            "fc_norm": eagle.fc_norm,
            "norm_output, which it would skip": eagle.norm_output,
            "EAGLE-3 with other than three taps": len(eagle.taps) != 3,
            **vllm_only,
        },
        "transformers": {
            f"dflash with a reduced vocabulary{whole}": family == "dflash" and draft.reduced,
            "dflash on a Gemma, whose embedding it would scale; use drafter=lm": block and kind.startswith("gemma"),
        },
        "vllm": {
            "a draft with another vocab_size than the target's; train it with drafter=lm, which pads it": family == "lm"
            and draft.config is not None
            and draft.config.vocab_size != target.config.vocab_size
        },
    }
    ignored: dict[str, object] = {
        f"the reduced vocabulary{whole}": draft.reduced
        and (family == "lm" or (engine, family) == ("sglang", "dflash")),
        f"depths above the block's {longest}; lower eval.depths": engine in ("llama.cpp", "transformers")
        and longest
        and depth > longest,
        "the draft's sliding window": engine != "vllm" and getattr(decoder, "sliding_window", None),
        "that layers of the block are causal": any(causal)
        and (engine == "transformers" or (engine == "llama.cpp" and not all(causal))),
        "a draft past its own context, which is shorter than the target's": engine == "vllm" and is_short,
        "the prompt's first token in a standalone draft": (engine, family) == ("sglang", "lm"),
    }
    return Limits(*([text for text, holds in rules.items() if holds] for rules in (refused[engine], ignored)))


def _tapped(engine: str, family: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _TAPPED.get(f"{engine} {family}") or _TAPPED.get(engine, ((), ()))


def has_gguf_rope(config: Any) -> bool:
    """Whether `train.export` can write it."""
    rope = getattr(config, "rope_parameters", None) or {}
    kind, settings = rope.get("rope_type"), rope.keys() - {"rope_type", "type", "rope_theta"}
    return kind in ("default", "llama3") or settings == _GGUF_ROPE.get(str(kind))


def require_servable(config: Config, target: Pretrained) -> None:
    """Before training, for `serve.engine`."""
    engine, decoding = config.serve.engine, config.eval
    if engine is None:
        return
    draft = planned_traits(config.drafter, target)
    if draft.family == "lm":  # Training pads it to the target's vocabulary.
        draft = replace(draft, config=copy.copy(draft.config))
        draft.config.vocab_size = target.config.vocab_size
    found = limits(engine, draft, target, max(decoding.depths))
    require(not found.refused, f"serve.engine is {engine}, which cannot serve {'; nor '.join(found.refused)}.")
    kind, decoder = target.config.model_type, draft.config or Qwen3Config(**decoder_settings(target.config))
    if draft.layout and engine != "transformers" and kind not in _tapped(engine, draft.family)[0]:
        log.warning(
            "Warning: %s may give a draft no access to the layers of a %s. Try it after one step.", engine, kind
        )
    if engine == "llama.cpp" and not (decoder.model_type in GGUF_MODELS and has_gguf_rope(decoder)):
        log.warning(
            "Warning: train.export writes no GGUF of this draft's architecture or RoPE. Use llama.cpp's converter."
        )
    has_trees = engine == "sglang" and draft.family in ("eagle3", "lm")
    ours_alone = {
        "eval.tree_nodes" + (", and grows trees by its own rule" if has_trees else ""): decoding.tree_nodes,
        "eval.min_confidence": decoding.min_confidence,
        "eval.block_verification": decoding.block_verification and not config.sampling.greedy,
    }
    for text in (*found.ignored, *(name for name, used in ours_alone.items() if used)):
        log.warning("Warning: %s ignores %s. Its accept length will differ from the report's.", engine, text)
    if not config.sampling.greedy and engine != "transformers":
        log.warning(
            "Warning: %s may draft greedily when it samples, which changes the accept length. Check with eval.engine.",
            engine,
        )
