"""From a row to the token ids that a server would build for its reply."""

from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from distill.data.readers import BadRow

FIELDS = ("messages", "turns", "prompt", "question")
_TEMPLATE_DATE = datetime(2025, 1, 1)  # Templates can read the clock, which would change the ids overnight.

Messages = list[dict[str, Any]]


def messages_of(row: Any) -> Messages:
    """The conversation up to its last user turn. Of `turns`, which holds no replies, that is the first."""
    if isinstance(row, BadRow):
        raise row
    if not isinstance(row, dict):
        raise BadRow("not a JSON object")
    fields = {str(key).strip().lower(): value for key, value in row.items() if value is not None}
    field = next((name for name in FIELDS if name in fields), None)
    if field is None:
        raise BadRow(f"no {', '.join(FIELDS[:-1])} or {FIELDS[-1]} field")
    value = fields[field]
    if field == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and field != "messages":
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise BadRow(f"{field} has the wrong type")
    messages = [_message(message) for message in value]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise BadRow("empty prompt")
    return messages


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise BadRow("a message lacks a role or text content")
    try:
        message["content"].encode()
    except UnicodeEncodeError:
        raise BadRow("not valid UTF-8") from None
    # Arrow fills absent keys with nulls, which a template can tell from absent.
    return {key: value for key, value in message.items() if value is not None} | {"role": message["role"].lower()}


def render(tokenizer: Any, messages: Messages) -> list[int]:
    if tokenizer.chat_template is None:  # A base model continues plain text.
        return tokenizer.encode("\n\n".join(message["content"] for message in messages), verbose=False)
    try:
        text = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, strftime_now=_TEMPLATE_DATE.strftime
        )
    except TemplateError as error:
        raise BadRow(f"the chat template refused it ({error})") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # The template writes any BOS itself.
