"""Reads the material that a row holds beside its prompt: a context, a quiz's choices, and documents."""

import re
import string
from typing import Any

from distill.data.conversation import Chat
from distill.data.rows.fields import Found
from distill.data.values import as_json, as_list, normal_fields, unpack

_FIELDS = ("context", "choices", "options")
_LABEL = r"(?:^|\s)(?:\(?\w[.):]|[-*])\s*"


def append_material(text: str, found: Found) -> str:
    """Return a prompt's text, followed by the context and the choices that it does not hold yet."""
    if found.is_request or found.all.keys().isdisjoint(_FIELDS):  # A server was sent the prompt as it stands.
        return text
    passages = _passages(found.ours.get("context"))
    if not all(passage in text for passage in passages):
        text = "\n\n".join([text, *passages])
    choices = _choices(found) if found.has_usual_prompt else {}
    if not _are_listed(choices, text):
        text += "\n\n" + "\n".join(f"{label}. {choice}" for label, choice in choices.items())
    return text


def material_left_out(chat: Chat, found: Found) -> set[str]:
    """Return the names of the fields whose text is in none of the messages."""
    if found.all.keys().isdisjoint(_FIELDS):
        return set()
    context = found.all.get("context")
    is_input = found.kind == "prompt" and context is found.ours.get("input")  # It has then joined the prompt.
    is_text = not is_input and isinstance(unpack(context), str | list)
    pieces = {"context": _passages(context) if is_text else [], "choices": list(_choices(found).values())}
    text = "\n".join(message["content"] for message in chat.messages)
    return {name for name, texts in pieces.items() if not all(piece in text for piece in texts)}


def parse_documents(value: Any) -> list[dict[str, Any]]:
    """Convert documents to the objects that chat templates take. A count or a list of ids is no document."""
    given = (unpack(each) if isinstance(each, str) else each for each in as_list(value))
    kept = (each for each in given if isinstance(each, dict) or (isinstance(each, str) and not each.isdigit()))
    return [each if isinstance(each, dict) else {"text": each} for each in kept if each]


def _passages(context: Any) -> list[str]:
    """Return the texts of a context. One of token ids has none."""
    parts = (part for part in as_list(context) if isinstance(part, str | dict | list))
    return [part if isinstance(part, str) else as_json(part) for part in parts]


def _choices(found: Found) -> dict[str, str]:
    """Return a quiz's choices by their labels. A response's `choices` and a request's `options` are none."""
    for key in ("choices", "options"):
        pairs = _labelled(unpack(found.all.get(key))) if key in found.all else []
        is_plain = all(len(str(label)) == 1 and isinstance(text, str | int | float) for label, text in pairs)
        if len(pairs) > 1 and is_plain:
            return {str(label): str(text) for label, text in pairs}
    return {}


def _labelled(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict) and normal_fields(value).keys() == {"label", "text"}:
        return list(zip(as_list(normal_fields(value)["label"]), as_list(normal_fields(value)["text"]), strict=False))
    if isinstance(value, dict):
        return list(value.items())
    if not isinstance(value, list) or len(value) > len(string.ascii_uppercase):
        return []
    if all(normal_fields(each).keys() == {"label", "text"} for each in value):
        return [(normal_fields(each)["label"], normal_fields(each)["text"]) for each in value]
    pairs = list(zip(string.ascii_uppercase, value, strict=False))
    unlabelled = [(label, re.sub(rf"^\(?{label}[.):]\s*", "", str(text))) for label, text in pairs]
    has_labels = all(isinstance(old, str) and old != new for (_, old), (_, new) in zip(pairs, unlabelled, strict=True))
    return unlabelled if has_labels else pairs


def _are_listed(choices: dict[str, str], text: str) -> bool:
    """Return whether a text lists all the choices. A short one may also be in the question by chance."""
    return all(choice in text and re.search(_LABEL + re.escape(choice), text) for choice in choices.values())
