# HANDOVER
from typing import Any

from distill.data import parse_row


def parse(row: Any, fields: Any) -> Any:
    return parse_row(row, fields)[:2]
