"""The reply stage: the target's replies to the training prompts, cached by content."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from conf import ranks
from distill.batch import Document
from distill.data.conversation import Prompt
from distill.files import digest
from distill.generation import ReplyWriter
from distill.progress import progress
from distill.runtime.device import needing_memory
from train.store import Store

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Writer(Protocol):
    @property
    def setting(self) -> dict[str, Any]:
        """All that a reply depends on, besides its prompt's ids."""

    def write(
        self, prompts: Sequence[Prompt], after_step: Callable[[], None]
    ) -> Iterator[tuple[Document, Tensor | None]]:
        """Documents in any order, with their features if it has them. It calls `after_step` while it waits."""


class ReplyCache:
    """Replies by their prompt's ids, which already reflect the data, tokenizer and template."""

    def __init__(self, root: Path, writer: Writer) -> None:
        self.store = Store(root / f"replies-v{FORMAT_VERSION}" / digest(writer.setting))
        self.store.agree()

    def get(self, prompt: Prompt) -> Document | None:
        key = digest(prompt)
        return Document(prompt, tuple(self.store[key].tolist())) if key in self.store else None

    def fill(self, prompts: list[Prompt], writer: Writer, features: Store | None = None) -> list[Document]:
        """A document per prompt, in order. Missing replies are written, and their features go to `features`."""
        distinct = dict.fromkeys(prompts)
        missing = [prompt for prompt in distinct if digest(prompt) not in self.store]
        log.info("Replies: %d cached, %d to write.", len(distinct) - len(missing), len(missing))

        def flush_if_due() -> None:  # Replies end in waves, and the last of a wave must not wait for the next.
            for store in (self.store, features):
                if store is not None:
                    store.flush_if_due()

        # One rank alone asks a server, so that server.concurrency holds for the whole job.
        own = ranks.share(missing) if isinstance(writer, ReplyWriter) else missing * ranks.is_main()
        written = progress("Writing replies", writer.write(own, flush_if_due), total=len(own), disable=not own)
        with self.store, features or nullcontext(), needing_memory("writing replies", "Lower replies.batch_size."):
            for document, stored in written:
                self.store[digest(document.prompt)] = torch.tensor(document.reply, dtype=torch.int32)
                if features is not None and stored is not None:
                    features[document.key] = stored
        self.store.agree()
        return [document for prompt in prompts if (document := self.get(prompt))]
