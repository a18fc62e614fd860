"""Builds the conversation that a row holds, whatever its shape.

Material that stands beside a prompt joins it: a context and a quiz's choices as text, documents through the template.
"""

import itertools
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from distill.data.conversation import MISSING, Chat, Content, Message, Turn
from distill.data.rows.fields import Found, find_fields, holds_messages, take_image_columns
from distill.data.rows.images import RowImages
from distill.data.rows.messages import parse_message, parse_messages, parse_text, parse_tools
from distill.data.rows.metadata import MAX_TOKENS, Constraint, as_id, find_constraints, find_sampling, find_thread
from distill.data.rows.prefill import CONTINUE_FLAG, continues_another_turn, split_prefill
from distill.data.rows.responses import complete_reply, is_completion, is_response, read_reply, reply_if_any
from distill.data.values import BadRow, as_flag, as_json, as_list, normal_fields, pick, require_shallow, unpack
from distill.data.vendors import WORDS
from distill.data.vendors.base import MEDIA, RAW
from distill.images import Images

_RENDERER_OPTIONS = {"conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt"}
_SYSTEM_BLOCKS = ("text", *WORDS.cache_markers)
_SWITCHES = ["reasoning_effort", "enable_thinking"]
_BEGINS_AS_MESSAGES = re.compile(r"""\s*(\{\s*["']messages["']\s*:\s*)?\[\s*\{\s*["'](role|content|from)["']\s*:""")

_MATERIAL = ("context", "choices", "options")
_LABEL = r"(?:^|\s)(?:\(?\w[.):]|[-*])\s*"


class Row(NamedTuple):
    content: Content
    category: str | None
    sampling: dict[str, float]  # The settings that it was logged with.
    reply_fault: BadRow | None = None  # Why its logged response gives no reply.
    conversation: str | None = None  # The id of the conversation, session or thread that the row names.
    left_out: frozenset[str] = frozenset()  # Phrases for what belongs in the prompt, and is not in it.
    constraints: Sequence[Constraint] = ()
    model: str | None = None

    @property
    def lost(self) -> frozenset[str]:
        """Return phrases for all that shaped the request besides its content."""
        return self.left_out | {f"the request's {each.name}" for each in self.constraints if each.name != MAX_TOKENS}


def parse_row(row: Any, field_map: Mapping[str, str], images: RowImages | None = None) -> Row:
    """Return all that a row holds, or raise `BadRow`. Without `images`, only text is read."""
    if isinstance(row, BadRow):
        raise row
    require_shallow(row)
    if not isinstance(row, dict | list | str):
        raise BadRow("not an object, a list of messages or a string")
    fields = row if isinstance(row, dict) else {"prompt": row}
    if images:
        fields = take_image_columns(fields, images, field_map)
    found = find_fields(fields, field_map)
    category = parse_text(found.ours.get("category")).strip() or None
    content = _parse_request(found, images)
    fault = None
    left_out = set[str]()
    if isinstance(content, Chat):
        left_out = _fields_left_out(content, found)
        try:
            content = _add_reply(content, found, images)
        except BadRow as reason:
            fault = reason
        if not content.openings or not any(m["role"] == "user" and m["content"].strip() for m in content.messages):
            raise BadRow("empty prompt")
    thread = as_id(found.ours.get("conversation_id")) if "conversation_id" in field_map else find_thread(fields)
    return Row(
        content=images.place_columns(content) if images else content,
        category=category,
        sampling=find_sampling(found.all),
        reply_fault=fault,
        conversation=thread,
        left_out=frozenset(f"the request's {name}" for name in left_out),
        constraints=find_constraints(found),
        model=_model_name(found.ours.get("model")),
    )


def parse_chat(messages: Sequence[Any], tools: Any = None, store: Images | None = None) -> Chat:
    """Convert the messages and tools that a program passes, entry by entry, or raise `BadRow`."""
    images = RowImages(store, Path()) if store else None
    return Chat([parse_message(entry, images) for entry in messages], tools=parse_tools(tools and list(tools)))


def parse_request_fields(chat: Chat, fields: Mapping[str, Any]) -> Row:
    """Return the row for a program's chat, with the fields that it passes beside it."""
    known = {"model", *(path.partition(".")[0] for name, paths in WORDS.constraints.items() for path in (name, *paths))}
    return Row(
        content=chat,
        category=None,
        sampling={},
        left_out=frozenset(f"the request's {name}" for name in fields.keys() - known),
        constraints=find_constraints(Found({"tools": chat.tools}, dict(fields), is_request=True)),
        model=_model_name(fields.get("model")),
    )


def _model_name(value: Any) -> str | None:
    return str(value).strip() if isinstance(value, str | int) else None


def _fields_left_out(chat: Chat, found: Found) -> set[str]:
    """Return the names of the fields that belong in a row's prompt, and are not in its chat."""
    return _material_left_out(chat, found) | ({CONTINUE_FLAG} if continues_another_turn(chat, found) else set())


def _parse_request(found: Found, images: RowImages | None) -> Content:
    """Build a row's conversation, without the reply that it may hold in a field of its own."""
    kind = found.kind
    ours = found.ours
    fields = found.all
    if kind is None or (kind == "input" and "context" in fields and "input" not in fields):
        if "custom_id" in fields:
            raise BadRow("a response without its request")
        names = ", ".join(repr(name[:30]) for name in itertools.islice(fields, 8))
        fix = f"Its fields are {names}. Set data.fields.prompt=<name> (eval.fields.prompt for eval.path)."
        raise BadRow("no prompt field, or an empty one", fix)
    value = unpack(ours[kind])
    if isinstance(value, str) and _BEGINS_AS_MESSAGES.match(value) and not re.search(r"[\]}]\s+\w", value):
        raise BadRow("a list of messages that does not parse", "A spreadsheet may have cut the cell. Use JSONL.")
    if kind in ("prompt", "input") and isinstance(ours[kind], str) and not holds_messages(value):
        value = ours[kind]  # A prompt may well be JSON.
    if kind == "prompt_ids" or (isinstance(value, list) and value and isinstance(value[0], int)):
        return _token_turns(value, ours)
    raw = kind == "prompt" and "prompt" in fields and (found.is_request or is_completion(ours.get("reply")))
    chat = _parse_prompt(value, found, images)
    raw = fields.get(RAW, raw) and not holds_messages(value)
    if raw and chat.pending:
        raise BadRow("a completion request with several prompts", "Give each a row of its own.")
    messages = [*_parse_system(ours.get("system"), chat.messages), *chat.messages]
    missing = fields.get(MISSING) or (as_list(ours.get("images")) and MEDIA)
    if messages and missing:
        messages[0] = messages[0] | {MISSING: missing}
    tools = parse_tools(ours.get("tools"))
    return Chat(messages, pending=chat.pending, tools=tools, options=_template_arguments(fields), raw=raw)


def _add_reply(chat: Chat, found: Found, images: RowImages | None) -> Chat:
    """Add the row's reply to its chat. Raise `BadRow` if it logs a response that gives none."""
    messages = chat.messages
    reply = found.ours.get("reply")
    if not messages or messages[-1]["role"] != "assistant":
        added = [] if reply is None or chat.pending else read_reply(reply, found.all, found.is_request)
        return replace(chat, messages=[*messages, *added])
    if begun := split_prefill(chat, found, images):
        return begun
    if reply is not None and (found.is_request or is_response(reply)):
        said = reply_if_any(reply, found.all, found.is_request)
        is_copy = [message["content"] for message in said] == [messages[-1]["content"]]
        return replace(chat, messages=[*messages[:-1], *said] if is_copy else messages[:-1])
    return replace(chat, messages=complete_reply(messages, found.all))


def _parse_system(value: Any, messages: list[Message]) -> list[Message]:
    """Convert the system text that stands beside the messages, unless they repeat it."""
    if value is None:
        return []
    blocks = unpack(value)
    if isinstance(blocks, list) and all(any(pick(block, key) for key in _SYSTEM_BLOCKS) for block in blocks):
        value = blocks or value
    added = (
        parse_messages(value) if isinstance(value, list) and holds_messages(value) else [_text_message("system", value)]
    )
    present = {message["content"].strip() for message in messages if message["role"] in ("system", "developer")}
    return [message for message in added if message["content"].strip() not in present]


def _template_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    options = unpack(fields.get("chat_template_kwargs") or {})
    if isinstance(options, dict) and CONTINUE_FLAG in options:  # It describes the last message, and no other turn.
        options = {key: value for key, value in options.items() if key not in (CONTINUE_FLAG, "add_generation_prompt")}
    if not isinstance(options, dict) or _RENDERER_OPTIONS & options.keys():
        raise BadRow("chat_template_kwargs is not an object of template arguments")
    beside = {key: as_flag(fields[key]) for key in _SWITCHES if key in fields}
    if "documents" in fields and (documents := _parse_documents(fields["documents"])):
        beside["documents"] = documents
    return beside | options


def _parse_prompt(value: Any, found: Found, images: RowImages | None) -> Chat:
    """Convert the value of the field that holds the prompt: messages, user turns or a text."""
    kind = found.kind
    fields = found.all
    if isinstance(value, list):
        if value and kind != "messages" and all(isinstance(turn, str) for turn in value):
            return Chat([_text_message("user", value[0])], tuple(value[1:]))
        return Chat(parse_messages(value, images))
    if isinstance(value, dict) and holds_messages([value]):
        return Chat(parse_messages([value], images))
    if isinstance(value, dict) and not all(str(key).isdigit() for key in value):
        fix = f"Give the prompt's path, as in data.fields.prompt={kind}.{str(next(iter(value)))[:30]}."
        raise BadRow(f"{kind} is an object with no messages in it", fix)
    if isinstance(value, dict):
        raise BadRow(f"{kind} has the wrong type", 'From pandas, save it with orient="records".')
    if kind in ("messages", "turns"):
        raise BadRow(f"{kind} is not a list", "If it holds the prompt's text, name it in data.fields.prompt.")
    context = found.ours.get("input", []) if kind == "prompt" else []
    parts = [value, *(context if isinstance(context, list) else [context])]
    if isinstance(context, list) and all(isinstance(part, int) for part in context) and "input" not in fields:
        parts = [value]  # Some servers return a context of token ids.
    text = "\n\n".join(as_json(part) if isinstance(part, dict) else parse_text(part) for part in parts)
    return Chat(
        [*_parse_history(fields), _text_message("user", _append_material(text, found) if text.strip() else text)]
    )


def _text_message(role: str, content: Any) -> Message:
    return {"role": role, "content": parse_text(content)}


def _parse_history(fields: dict[str, Any]) -> list[Message]:
    """Convert Alpaca's `history` field, which holds earlier turns as pairs, to messages."""
    pairs = unpack(fields.get("history", []))
    if not isinstance(pairs, list) or not all(
        isinstance(p, dict) or (isinstance(p, list) and len(p) == 2) for p in pairs
    ):
        raise BadRow("history is not a list of pairs or messages")
    entries = ([pair] if isinstance(pair, dict) else map(_text_message, ("user", "assistant"), pair) for pair in pairs)
    return parse_messages(itertools.chain(*entries))


def _token_turns(tokens: Any, found: dict[str, Any]) -> tuple[Turn, ...]:
    ids = _parse_ids(tokens)
    if "mask" not in found:
        return (Turn(ids, _parse_ids(found["reply_ids"]) if "reply_ids" in found else None),)
    mask = _parse_ids(found["mask"])
    if len(mask) != len(ids):
        raise BadRow("the mask and the ids differ in length")
    ignored = -100 if min(mask, default=0) < 0 else 0
    turns = []
    start = 0
    for supervised, run in itertools.groupby(mask, lambda value: value != ignored):
        end = start + len(list(run))
        if supervised and start:
            turns.append(Turn(ids[:start], ids[start:end]))
        start = end
    if not turns:
        raise BadRow("the mask leaves no prompt, or no supervised token")
    return tuple(turns)


def _parse_ids(value: Any) -> tuple[int, ...]:
    value = unpack(value)
    if not isinstance(value, list) or not all(isinstance(token, int) for token in value):
        raise BadRow("token ids are not a list of integers")
    return tuple(map(int, value))


def _append_material(text: str, found: Found) -> str:
    """Return a prompt's text, followed by the context and the choices that it does not hold yet."""
    if found.is_request or found.all.keys().isdisjoint(_MATERIAL):  # A server was sent the prompt as it stands.
        return text
    passages = _passages(found.ours.get("context"))
    if not all(passage in text for passage in passages):
        text = "\n\n".join([text, *passages])
    choices = _choices(found) if found.has_usual_prompt else {}
    if not _lists_choices(choices, text):
        text += "\n\n" + "\n".join(f"{label}. {choice}" for label, choice in choices.items())
    return text


def _material_left_out(chat: Chat, found: Found) -> set[str]:
    """Return the names of the fields whose text is in none of the messages."""
    if found.all.keys().isdisjoint(_MATERIAL):
        return set()
    context = found.all.get("context")
    is_input = found.kind == "prompt" and context is found.ours.get("input")  # It has then joined the prompt.
    is_text = not is_input and isinstance(unpack(context), str | list)
    pieces = {"context": _passages(context) if is_text else [], "choices": list(_choices(found).values())}
    text = "\n".join(message["content"] for message in chat.messages)
    return {name for name, texts in pieces.items() if not all(piece in text for piece in texts)}


def _parse_documents(value: Any) -> list[dict[str, Any]]:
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
        pairs = _label_choices(unpack(found.all.get(key))) if key in found.all else []
        is_plain = all(len(str(label)) == 1 and isinstance(text, str | int | float) for label, text in pairs)
        if len(pairs) > 1 and is_plain:
            return {str(label): str(text) for label, text in pairs}
    return {}


def _label_choices(value: Any) -> list[tuple[Any, Any]]:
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


def _lists_choices(choices: dict[str, str], text: str) -> bool:
    """Return whether a text lists all the choices. A short one may also be in the question by chance."""
    return all(choice in text and re.search(_LABEL + re.escape(choice), text) for choice in choices.values())
