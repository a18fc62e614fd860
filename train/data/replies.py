"""Caches the replies to the training prompts by content, and has a writer supply those that are missing."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from distill import Document, Prompt, digest, log
from distill.files import FORMAT_VERSION
from distill.prefixes import find_prefixes
from distill.progress import progress
from distill.run import ranks
from distill.runtime import needing_memory
from distill.targets import ReplyWriter
from train.data.reply_server import ServerWriter
from train.data.shared_rows import put_rows
from train.data.store import Store

Writer = ReplyWriter | ServerWriter
_METRICS_SECONDS = 10


class ReplyMeter:
    """Counts the replies that a job writes, and shows their metrics after the first, the last and every few seconds."""

    def __init__(self, show: Callable[[dict[str, float]], None] = lambda _: None) -> None:
        self.written = 0
        self.prompts = 0  # Those that the corpus is being built from.
        self._show = show
        self._tokens = 0
        self._began = time.monotonic()
        self._due = 0.0

    def add(self, document: Document, *, copies: int, is_last: bool) -> None:
        """Count a reply, and those that the other replicas write meanwhile: `copies` in all."""
        self.written += copies
        self._tokens += copies * len(document.reply)
        seconds = time.monotonic() - self._began
        if seconds >= self._due or is_last:
            self._due = seconds + _METRICS_SECONDS
            metrics = {"written": self.written, "tokens_per_second": self._tokens / seconds, "seconds": seconds}
            self._show({f"replies/{name}": value for name, value in (metrics | {"prompts": self.prompts}).items()})


class ReplyCache:
    """Stores replies on disk by their prompt's ids, which already reflect the data, tokenizer and template."""

    def __init__(self, root: Path, writer: Writer) -> None:
        self._is_usable: Callable[[Document], bool] = bool
        if isinstance(writer, ServerWriter):
            self._is_usable = writer.is_usable
            equivalent = writer.earlier_setting
        else:  # Exact replies also serve a run that would write its own with bf16 products, but not the reverse.
            equivalent = {key: value for key, value in writer.setting.items() if key != "products"}
        self.store = Store(root / f"replies-v{FORMAT_VERSION}" / digest(writer.setting), also=digest(equivalent))
        self.store.sync()

    def get(self, prompt: Prompt) -> Document | None:
        key = digest(prompt)
        document = Document(prompt, tuple(self.store[key].tolist())) if key in self.store else None
        return document if document and self._is_usable(document) else None

    def fill(
        self, prompts: list[Prompt], writer: Writer, features: Store | None = None, meter: ReplyMeter | None = None
    ) -> list[Document]:
        """Return a document per answered prompt, in order. Write missing replies; their features go to `features`."""
        distinct = dict.fromkeys(prompts)
        missing = [prompt for prompt in distinct if not self.get(prompt)]
        log.info("Replies: %d cached, %d to write.", len(distinct) - len(missing), len(missing))

        def flush_if_due() -> None:  # Replies end in waves, and the last of a wave must not wait for the next.
            for store in (self.store, features):
                if store is not None:
                    store.flush_if_due()

        own = _own_share(missing, writer)
        cuts = dict(zip(distinct, find_prefixes(list(distinct)), strict=True)) if own and features else {}
        copies = writer.askers if isinstance(writer, ServerWriter) else ranks.replicas()
        written = progress("Writing replies", writer.write(own, flush_if_due), total=len(own), disable=not own)
        with self.store, features or nullcontext(), needing_memory("writing replies", "Lower replies.batch_size."):
            for number, (document, stored) in enumerate(written, 1):
                self.store[digest(document.prompt)] = torch.tensor(document.reply, dtype=torch.int32)
                if features is not None and stored is not None:
                    put_rows(features, document, stored, cuts.get(document.prompt, ()))
                if meter:
                    meter.add(document, copies=copies, is_last=number == len(own))
        self.store.sync()
        return [document for prompt in prompts if (document := self.get(prompt))]


def _own_share(prompts: Sequence[Prompt], writer: Writer) -> Sequence[Prompt]:
    """Return the prompts that this rank answers."""
    if isinstance(writer, ServerWriter):
        return writer.share(prompts)
    # The turns of a dialogue go to one rank, which reads their history once.
    dialogues = [list(turns) for _, turns in itertools.groupby(prompts, lambda each: writer.trunks.get(each, each))]
    return list(itertools.chain(*ranks.share(dialogues)))
