"""Hides keys, tokens and passwords. Whatever stores, prints or sends settings passes them through `redacted`."""

import itertools
import os
import re
from typing import Any

HIDDEN = "REDACTED"

_WORDS = r"(?:keys?|apikey|token|secrets?|password|passwd|passphrase|pwd|pat|auth|authorization|credentials?|cookie)"
# A name of a flag or a variable that ends in such a word. `--tokenizer` and `--api-key-file` do not.
_NAME = rf"(?:[a-z0-9]+[-_.])*{_WORDS}"
_FLAG = re.compile(rf"--{_NAME}|-hft", re.IGNORECASE)
# In a mapping, `eos_token` and a plain `key` are no secrets, so only these names count.
_FIELD = (
    r"[\w.-]*(?:(?:api|access|secret|private|admin|account|subscription)[-_]?key|secret|password|passwd|authorization"
    r"|credentials?|(?:hf|hub|api|auth|access|bearer|session|security|sas)[-_]?token)"
)
_IS_FIELD = re.compile(_FIELD, re.IGNORECASE).fullmatch
_VALUE = r"""(?:'[^'\n]*'|\\?"[^"\n]*"|[^\s'"`,\]]+(?:,(?!-)[^\s'"`,\]]+)*)"""
# What follows a flag and is no secret: another flag, a model's special token, or a file.
_HARMLESS = re.compile(r"""['"]?(?:--|-[a-z]{1,4}\b|<|[~.]?/[\w/.-]+\.\w+)""")
_NEXT_WORD = rf"""(?:=|[ \t]+|['"]?, ?)(?!{_HARMLESS.pattern})"""  # As in a shell's command, or in a list.
_MORE_KEYS = r"(?:[ \t]+\w[\w-]{7,}(?![^\s'\"]))*"  # vLLM takes several.
_QUOTE = r"""\\?['"]"""
# In each pattern, the group is what leads up to the secret.
_PATTERNS = [
    re.compile(rf"((?<![\w-])(?:{_FLAG.pattern}){_NEXT_WORD}){_VALUE}{_MORE_KEYS}", re.IGNORECASE),
    re.compile(rf"(\b(?=[A-Z0-9_]+=)(?i:{_NAME})=){_VALUE}"),
    re.compile(
        rf"((?:(?<![\w./-]){_FIELD}(?:{_QUOTE})?(?:: ?|=)|{_QUOTE}token{_QUOTE}: ?)"
        rf"\[?(?:{_QUOTE})?(?:Bearer |Basic )?)"
        r"""(?!true|false|null|None|\d{1,7}\b|Bearer |Basic )[^\s'"\\,}\[\]&]+""",
        re.IGNORECASE,
    ),
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
    re.compile(r"(://)[^\s/@'\"]+(?=@)"),
    re.compile(r"([?&](?:[\w-]*(?:key|token|signature)|sig)=)[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"()(?<![\w/.-])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|A[KS]IA[0-9A-Z]{16})"),
]
_SHORTEST_VARIABLE = 12  # A shorter value, such as `true` or `EMPTY`, would also hide harmless text.


def redacted(value: Any) -> Any:
    """Return a text, or lists and mappings of texts, with every secret in them replaced.

    A secret is known by the name of its flag, variable or field, by its shape, or by being the value of such a
    variable in the environment.
    """
    return _hide(value, _environment_secrets())


def _environment_secrets() -> list[str]:
    named = (value for name, value in os.environ.items() if re.fullmatch(_NAME, name, re.IGNORECASE))
    return [value for value in named if len(value) >= _SHORTEST_VARIABLE and not value.startswith("/")]


def _hide(value: Any, known: list[str]) -> Any:
    if isinstance(value, str):
        return _hide_in_text(value, known)
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(part, str) and _IS_FIELD(str(key)) else _hide(part, known)
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        pairs = itertools.pairwise([None, *value])
        return [HIDDEN if _is_flags_secret(before, part) else _hide(part, known) for before, part in pairs]
    return value


def _is_flags_secret(before: Any, word: Any) -> bool:
    """Return whether a word of a command is the value of a secret flag, which stands `before` it."""
    return isinstance(before, str) and bool(_FLAG.fullmatch(before)) and not _HARMLESS.match(str(word))


def _hide_in_text(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text
