"""Shows what training will see: a few documents, with their supervised tokens marked."""

import itertools
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from distill.batch import Document
from distill.text import pieces, printable

_DOCUMENTS, _CHARACTERS = 3, 400


def show_documents(documents: Iterable[Document], tokenizer: Any) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for number, document in enumerate(itertools.islice(documents, _DOCUMENTS), 1):
        # The reply's first token comes from the target's prefill, so no draft predicts it.
        ids, context = document.prompt + document.reply, len(document.prompt) + 1
        before, supervised = (_shortened(text) for text in pieces(tokenizer, ids, [context, len(ids)]))
        note = f"{len(document.anchors)} supervised, in [[ ]]" if document.reply else "its reply is not written yet"
        console.print(Text(f"\nSample {number}: {len(ids)} tokens; {note}", "bold"))
        console.print(Text.assemble((before, "dim"), (f"[[{supervised}]]" if document.reply else "", "green")))


def _shortened(text: str) -> str:
    half = _CHARACTERS // 2
    return printable(text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}")
