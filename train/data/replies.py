"""Caches the replies to the training prompts by content, and has a writer supply those that are missing."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from distill import Document, Prompt, digest, log
from distill.progress import progress
from distill.run import ranks
from distill.runtime import needing_memory
from distill.targets import ReplyWriter
from train.data.store import Store

FORMAT_VERSION = 1
OnReply = Callable[[Document, bool], None]  # Gets each new reply, and whether it is the last of those asked for.


class Writer(Protocol):
    @property
    def setting(self) -> dict[str, Any]:
        """Return everything that a reply depends on, besides its prompt's ids."""

    def write(
        self, prompts: Sequence[Prompt], after_step: Callable[[], None]
    ) -> Iterator[tuple[Document, Tensor | None]]:
        """Yield documents in any order, each with its features or None. Call `after_step` while waiting."""


class ReplyCache:
    """Stores replies on disk by their prompt's ids, which already reflect the data, tokenizer and template."""

    def __init__(self, root: Path, writer: Writer) -> None:
        # Exact replies also serve a run that would write its own with bf16 products, but not the other way round.
        exact = {key: value for key, value in writer.setting.items() if key != "products"}
        earlier = getattr(writer, "earlier_setting", exact)
        self.store = Store(root / f"replies-v{FORMAT_VERSION}" / digest(writer.setting), also=digest(earlier))
        self._is_usable: Callable[[Document], bool] = getattr(writer, "is_usable", bool)
        self.store.sync()

    def get(self, prompt: Prompt) -> Document | None:
        key = digest(prompt)
        document = Document(prompt, tuple(self.store[key].tolist())) if key in self.store else None
        return document if document and self._is_usable(document) else None

    def fill(
        self, prompts: list[Prompt], writer: Writer, features: Store | None = None, on_reply: OnReply = lambda *_: None
    ) -> list[Document]:
        """Return a document per answered prompt, in order. Write missing replies; their features go to `features`."""
        distinct = dict.fromkeys(prompts)
        missing = [prompt for prompt in distinct if not self.get(prompt)]
        log.info("Replies: %d cached, %d to write.", len(distinct) - len(missing), len(missing))

        def flush_if_due() -> None:  # Replies end in waves, and the last of a wave must not wait for the next.
            for store in (self.store, features):
                if store is not None:
                    store.flush_if_due()

        # One rank alone asks a server, so that server.concurrency holds for the whole job.
        own = missing * ranks.is_main()
        if isinstance(writer, ReplyWriter):  # The turns of a dialogue go to one rank, which reads their history once.
            dialogues = [list(run) for _, run in itertools.groupby(missing, lambda p: writer.trunks.get(p, p))]
            own = list(itertools.chain(*ranks.share(dialogues)))
        written = progress("Writing replies", writer.write(own, flush_if_due), total=len(own), disable=not own)
        with self.store, features or nullcontext(), needing_memory("writing replies", "Lower replies.batch_size."):
            for number, (document, stored) in enumerate(written, 1):
                self.store[digest(document.prompt)] = torch.tensor(document.reply, dtype=torch.int32)
                if features is not None and stored is not None:
                    features[document.key] = stored
                on_reply(document, number == len(own))
        self.store.sync()
        return [document for prompt in prompts if (document := self.get(prompt))]
