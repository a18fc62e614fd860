"""Keeps a run's held-out prompts in its folder, so that a restart tokenises nothing."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distill import UserError, digest
from distill.checksums import find_damage
from distill.data import Chat, Conversation, Data, Renderer, Splits, Turn
from distill.marks import prompt_record, read_prompt
from distill.run import RunFolder
from distill.run.upgrade import upgrade_prompts

PROMPTS = "prompts.json"


def keep_data(folder: Path, data: Data, inputs: str) -> None:
    """Write the selection and test prompts to prompts.json. The stored corpus stands in for the training prompts."""
    kept = {
        "inputs": inputs,
        "key": data.key,
        "summary": data.summary,
        "selection": list(map(_conversation_record, data.splits.selection)),
        "test": list(map(_conversation_record, data.splits.test)),
    }
    with suppress(TypeError, ValueError):  # A row may hold what JSON cannot, such as a date. It is then read again.
        RunFolder(folder).write(PROMPTS, {"checksum": digest(kept), "kept": kept})


def load_data(folder: Path, inputs: Container[str] | None, renderer: Renderer) -> Data | None:
    """Return the stored selection and test prompts, if they are whole and come from any `inputs` that are given."""
    if find_damage(folder / PROMPTS):
        return None
    with suppress(UserError):
        kept = RunFolder(folder).read(PROMPTS)["kept"]
        if inputs is None or kept["inputs"] in inputs:
            selection = upgrade_prompts([_parse_conversation(fields) for fields in kept["selection"]], renderer)
            test = upgrade_prompts([_parse_conversation(fields) for fields in kept["test"]], renderer)
            return Data(Splits((), selection, test), kept["summary"], kept["key"])
    return None


def _conversation_record(conversation: Conversation) -> dict[str, Any]:
    return asdict(conversation) | prompt_record(conversation.prompt, "prompt")


def _parse_conversation(fields: dict[str, Any]) -> Conversation:
    stored = fields["content"]
    content: Chat | tuple[Turn, ...]
    if isinstance(stored, dict):
        content = replace(Chat(**stored), pending=tuple(stored["pending"]))
    else:
        content = tuple(Turn(tuple(prompt), reply if reply is None else tuple(reply)) for prompt, reply, _ in stored)
    labels = {name: value for name, value in fields.items() if name not in ("prompt", "terms", "content")}
    return Conversation(read_prompt(fields, "prompt"), content, **labels)
