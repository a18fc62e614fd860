"""README.md beside a draft: what was measured, and how to serve it. It quotes no prompt."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.drafters.saved import Traits
from distill.files import atomic
from distill.pretrained import Pretrained
from distill.text import printable
from eval.report import words
from eval.serving import commands
from eval.serving.limits import FAMILIES, GGUF_MODELS, has_gguf_rope, limits
from eval.verdict import explained

CARD = "README.md"
_UNMEASURED = "Nothing yet. Run `draftsmith eval`, and name its folder in `export.report` when you export."
_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "llama.cpp": "llama.cpp", "transformers": "transformers"}


def write_card(
    folder: Path,
    draft: Traits,
    target: Pretrained,
    report: dict[str, Any],
    depth: int,
    place: str,
    form: str = "native",
) -> None:
    """`place` is where the commands find this folder: its absolute path, or its hub id."""
    local = Path(target.name).expanduser()
    target = replace(target, name=str(local.absolute())) if local.is_dir() else target
    lines = [
        "---",
        *([] if local.is_dir() else [f"base_model: {target.name}"]),
        f"tags: [speculative-decoding, draftsmith, {draft.family}]",
        "---",
        f"# A draft for {_code(target.name)}",
        f"\nThis {draft.family} draft proposes tokens for speculative decoding. The output stays that of the model.",
        "\n## Measured\n",
        *(_figures(report) if report else [_UNMEASURED]),
        f"\n## Serving at depth {depth}",
    ]
    dtype = "float32" if report.get("runtime", {}).get("precision") == "fp32" else "bfloat16"
    for engine in {"native": FAMILIES, "gguf": ["llama.cpp"], "speculators": ["vllm"]}[form]:
        found = limits(engine, draft, target, depth)
        lines.append(f"\n### {_NAMES[engine]}\n")
        if found.refused:
            lines.append(f"It cannot serve {'; nor '.join(found.refused)}.")
        elif engine == "transformers":
            lines.append(_block("python", commands.transformers(draft.family, target, place, depth, dtype)))
        elif engine == "llama.cpp":
            lines.append(
                _block("bash", "\n".join(map(shlex.join, _llama_cpp(draft.family, target, folder, place, depth, form))))
            )
        else:
            command = getattr(commands, engine)(draft.family, target, place, depth, dtype)
            context = getattr(draft.config, "max_position_embeddings", target.context_length)
            if engine == "sglang" and context < target.context_length:  # Or it refuses to start.
                command += ["--context-length", str(context)]
            lines.append(_block("bash", shlex.join(command)))
        lines += [f"\nIt ignores {text}." for text in found.ignored if not found.refused]
    with atomic(folder / CARD) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def _llama_cpp(family: str, model: Pretrained, folder: Path, place: str, depth: int, form: str) -> Iterator[list[str]]:
    files, has_target = Path(place), (folder / "target.gguf").exists()
    if form == "native":
        files, has_target = Path("export/gguf"), model.config.model_type in GGUF_MODELS and has_gguf_rope(model.config)
        names = [f"draft={_hydra_text(place)}", f"target.model={_hydra_text(model.name)}"]
        names += [f"target.revision={_hydra_text(model.revision)}"] if model.revision else []
        names += ["target.trust_remote_code=true"] * model.trust_remote_code
        yield ["draftsmith", "export", *names, "format=gguf", "run.dir=export"]
    elif not files.is_absolute():
        files, has_target = Path(files.name), False
        yield ["hf", "download", place, "--local-dir", str(files)]
    target = str(files / "target.gguf") if has_target else "YOUR_TARGET.gguf"
    yield commands.llama_cpp(family, target, str(files / "draft.gguf"), depth)


def _figures(report: dict[str, Any]) -> Iterator[str]:
    yield "| Depth | Accept length | Speedup (95% interval) |\n|---|---|---|"
    yield f"| {words.shape(report)} | {report['accept_length']:.2f} | {words.ratio(report['speedup'])} |\n"
    yield f"{next(words.notes(report))} Measured by Draftsmith's own loop at batch size 1. {explained(report)}"
    if report.get("nodes") or report["min_confidence"]:
        yield "\nThe commands below draft whole chains, so their figures will differ."


def _hydra_text(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+", text) else "'" + text.replace("'", "\\'").replace("${", "\\${") + "'"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    return f"{_fence(text, 1)} {' '.join(printable(text).split())} {_fence(text, 1)}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
