"""Keeps a run's held-out prompts in its folder, so that a restart tokenises nothing."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distill import UserError, digest, read_json, write_json
from distill.data import Chat, Conversation, Data, Renderer, Splits, Turn
from distill.data.linking import with_groups

FORMAT_VERSION = 1
PROMPTS = "prompts.json"


def keep_data(folder: Path, data: Data, inputs: str) -> None:
    """Write the selection and test prompts to prompts.json. The stored corpus stands in for the training prompts."""
    held = {name: list(map(asdict, getattr(data.splits, name))) for name in ("selection", "test")}
    kept = {"inputs": inputs, "key": data.key, "summary": data.summary} | held
    with suppress(TypeError, ValueError):  # A row may hold what JSON cannot, such as a date. It is then read again.
        record = {"format_version": FORMAT_VERSION, "checksum": digest(kept), "kept": kept}
        write_json(folder / PROMPTS, record, verbatim=True)


def load_data(folder: Path, inputs: Container[str], renderer: Renderer) -> Data | None:
    """Return the stored selection and test prompts, if they are whole and were read from any of these inputs."""
    with suppress(UserError):
        record = read_json(folder / PROMPTS, FORMAT_VERSION)
        kept = record.get("kept", {})
        if record.get("checksum") == digest(kept) and kept["inputs"] in inputs:
            selection, test = (list(map(_conversation, kept[name])) for name in ("selection", "test"))
            if any(each.group is None for each in test):
                selection = with_groups(selection, renderer)
                test = with_groups(test, renderer)
            return Data(Splits((), selection, test), kept["summary"], kept["key"])
    return None


def _conversation(fields: dict[str, Any]) -> Conversation:
    stored = fields["content"]
    content: Chat | tuple[Turn, ...]
    if isinstance(stored, dict):
        content = replace(Chat(**stored), pending=tuple(stored["pending"]))
    else:
        content = tuple(Turn(tuple(prompt), reply if reply is None else tuple(reply)) for prompt, reply, _ in stored)
    return replace(Conversation(**fields), prompt=tuple(fields["prompt"]), content=content)
