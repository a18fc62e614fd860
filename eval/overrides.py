"""Spells values for the Draftsmith commands that reports and model cards print."""

import re


def hydra_text(text: str) -> str:
    """Quote a text, if need be, so that Hydra reads it as it is."""
    if re.fullmatch(r"[\w./-]+", text):
        return text
    escaped = text.replace("'", "\\'").replace("${", "\\${")
    return f"'{escaped}'"
