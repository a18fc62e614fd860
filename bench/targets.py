"""Prints the table of targets in docs/serving.md, from the rules that the jobs themselves apply."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from distill import UserError
from distill.drafters import Traits, shipped_families
from distill.drafters.mtp.layouts import LAYOUTS
from distill.engines import engines
from distill.engines.base import Engine
from distill.targets import Pretrained
from distill.targets.support import FAST, GENERAL, why_general

KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama": ("llama", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", {}),
    "GLM-4.5": ("glm4_moe", {}),
    "gpt-oss": ("gpt_oss", {}),
    "Gemma 4": ("gemma4_text", {}),
    "DeepSeek-V3, Kimi K2": ("deepseek_v3", {}),
    "GLM-5": ("glm_moe_dsa", {}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Nemotron-H": ("nemotron_h", {}),
    "Granite 4": ("granitemoehybrid", {}),
    "LFM2": ("lfm2", {"full_attn_idxs": [2]}),
}


def _families(target: Pretrained) -> Iterator[Traits]:
    for recipe, traits in shipped_families().values():
        if traits.native:
            if target.config.model_type in LAYOUTS:
                yield replace(traits, config=target.config)
        elif not (traits.standalone and why_general(target.config)):
            with suppress(UserError):
                yield recipe().traits(target)


def _served(engine: Engine, target: Pretrained, families: list[Traits]) -> str:
    def is_unknown(draft: Traits) -> bool:
        known = draft.layout and engine.tapped_targets(draft)
        return bool(known and target.config.model_type not in known[0])

    served = [draft for draft in families if not engine.limits(draft, target, 3).refused]
    refused = [draft.family for draft in families if draft not in served]
    if len(refused) < len(served) and not any(map(is_unknown, served)):
        return f"all but {', '.join(refused)}" if refused else "all"
    return ", ".join(f"{draft.family}?" if is_unknown(draft) else draft.family for draft in served) or "none"


def table() -> str:
    """Return the table as Markdown. Kinds of target that are treated alike share a row."""
    servers = [engine for engine in engines().values() if engine.has_server]
    tapped = ", ".join(name for name, (_, kind) in shipped_families().items() if not (kind.native or kind.standalone))
    alike = defaultdict[tuple[str, ...], list[str]](list)
    for name, (kind, settings) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(kind, **settings).save_pretrained(folder)
            families = list(_families(target := Pretrained(folder)))
            names = ", ".join(draft.family for draft in families).replace(tapped, "tapped")
            own = GENERAL if why_general(target.config) else FAST, names
            alike[*own, *(_served(engine, target, families) for engine in servers)].append(f"{name} (`{kind}`)")
    header = ["Target (`model_type`)", "Path", "Families", *(engine.title for engine in servers)]
    rows = [header, ["---"] * len(header), *([", ".join(names), *cells] for cells, names in alike.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(table(), end="")
