"""Rewrites messages into the forms that particular chat templates want, and finds out which a template needs."""

import re
from collections.abc import Callable, Collection
from typing import Any

from distill import digest
from distill.data.conversation import IMAGE_MARK, REASONING, Message
from distill.data.values import BadRow, as_json

Form = Callable[[list[Message]], list[Message]]

_SYSTEM = ("system", "developer")


def mark(number: int) -> str:
    """Return a word that no template holds, and that trimming and escaping leave as it is."""
    return f"zq{number}qz"


def marked_call(text: str, name: str = "find") -> dict[str, Any]:
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {"key": text}}}


def marked_tool(text: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
    return {"type": "function", "function": {"name": "find", "description": text, "parameters": schema}}


def rename_developer(messages: list[Message]) -> list[Message]:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def join_system(messages: list[Message]) -> list[Message]:
    """Join the system and developer messages that open a conversation."""
    count = next((index for index, m in enumerate(messages) if m["role"] not in _SYSTEM), len(messages))
    text = "\n\n".join(message["content"] for message in messages[:count])
    return [messages[0] | {"content": text}, *messages[count:]] if count else messages


def move_system_to_user(messages: list[Message]) -> list[Message]:
    """Move the text of each system message to the start of the next user turn."""
    kept = []
    waiting = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user":
            kept.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            kept.append(message)
    return messages if waiting else kept


def encode_arguments(messages: list[Message]) -> list[Message]:
    def encode(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return [m | {"tool_calls": list(map(encode, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def shorten_ids(messages: list[Message]) -> list[Message]:
    """Give calls and results ids of nine letters and digits, as Mistral wants. Results with no id follow the calls."""

    def short(given: Any) -> str:
        return str(given)[-9:] if re.fullmatch("[A-Za-z0-9]{9}", str(given)[-9:]) else digest(str(given))[:9]

    changed = []
    open_ids = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            open_ids = [short(call.get("id") or (index, place)) for place, call in enumerate(calls)]
            message = message | {"tool_calls": [c | {"id": i} for c, i in zip(calls, open_ids, strict=True)]}
        elif message["role"] == "tool":
            own = short(message.get("tool_call_id") or next(iter(open_ids), index))
            message = message | {"tool_call_id": own}
            open_ids = [each for each in open_ids if each != own]
        changed.append(message)
    return changed


def add_empty_reasoning(messages: list[Message]) -> list[Message]:
    return [dict.fromkeys(REASONING, "") | m if m["role"] == "assistant" else m for m in messages]


def wrap_text_in_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} if m["content"] else m for m in messages]


def add_rare_reasoning_names(messages: list[Message]) -> list[Message]:
    """Put the reply's reasoning under the names that few templates know."""
    *history, last = messages
    names = ("thought", "think", "tool_plan") if last.get("reasoning") else ()
    return [*history, last | dict.fromkeys(names, last.get("reasoning"))]


def add_reasoning_part(messages: list[Message]) -> list[Message]:
    *history, last = messages
    if not last.get("reasoning"):
        return messages
    parts = last["content"] if isinstance(last["content"], list) else [{"type": "text", "text": last["content"]}]
    return [*history, last | {"content": [{"type": "thinking", "thinking": last["reasoning"]}, *parts]}]


def expand_image_marks(messages: list[Message]) -> list[Message]:
    """Turn the marks in messages into the image parts that chat templates know."""
    return [m | {"content": _image_parts(m["content"])} if _has_image(m["content"]) else m for m in messages]


def _has_image(content: Any) -> bool:
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return any(map(IMAGE_MARK.search, texts))


def _image_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return [new for part in content for new in (_image_parts(part["text"]) if "text" in part else [part])]
    pieces = enumerate(IMAGE_MARK.split(content))  # Texts and the images' names take turns.
    return [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in pieces if text]


# What is tried on a row that the template refuses.
FALLBACKS: tuple[Form, ...] = (encode_arguments, move_system_to_user, shorten_ids, add_empty_reasoning)
_ORDER: tuple[Form, ...] = (
    rename_developer,
    join_system,
    *FALLBACKS,
    wrap_text_in_parts,
    add_rare_reasoning_names,
    add_reasoning_part,
)


def apply_forms(messages: list[Message], forms: Collection[Form]) -> list[Message]:
    for form in _ORDER:
        if form in forms:
            messages = form(messages)
    return messages


def needed_forms(render: Callable[[list[Message], list[Form]], str], known: list[Form]) -> list[Form]:
    """Render small conversations of marks, and add to `known` each form that makes the template show more of them."""
    user = {"role": "user", "content": mark(0)}
    system = {"role": "system", "content": mark(1)}
    developer = {"role": "developer", "content": mark(2)}
    answer = {"role": "assistant", "content": mark(3)}
    call = {"role": "assistant", "content": "", "tool_calls": [marked_call(mark(4))]}
    thought = dict.fromkeys(REASONING, mark(5))
    probes: list[tuple[list[Message], list[Form]]] = [
        ([user], [wrap_text_in_parts]),
        ([developer, user], [rename_developer]),
        ([system, developer, user], [join_system]),
        ([user, call], [encode_arguments]),
        ([user, answer | thought], [add_rare_reasoning_names, add_reasoning_part]),
        ([user, call | thought], [add_rare_reasoning_names]),
    ]

    def count_marks(messages: list[Message], forms: list[Form]) -> int:
        try:
            text = render(messages, forms)
        except BadRow:
            return 0
        # A template that does not know parts prints the list itself.
        return 0 if re.search("""['"]type['"]: ?['"]text""", text) else sum(mark(n) in text for n in range(6))

    for messages, candidates in probes:
        for form in candidates:
            if count_marks(messages, [*known, form]) > count_marks(messages, known):
                known = [*known, form]
    return known
