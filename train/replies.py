"""The reply stage: the target's replies to the training prompts, cached by content."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

from distill.batch import Document
from distill.data.prompts import Prompt
from distill.files import digest
from distill.progress import progress
from train.generation import ReplyWriter
from train.store import Store

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class ReplyCache:
    """Replies by their prompt's ids, which already reflect the data, tokenizer and template."""

    def __init__(self, root: Path, writer: ReplyWriter) -> None:
        target = writer.target
        setting = {
            "weights": target.source.fingerprint,
            "dtype": str(target.runtime.dtype),
            "stop_tokens": sorted(target.stop_tokens),
            "max_new_tokens": writer.max_new_tokens,
            "sampling": None if writer.sampling.greedy else asdict(writer.sampling) | {"seed": writer.seed},
        }
        self.store = Store(root / f"replies-v{FORMAT_VERSION}" / digest(setting))

    def get(self, prompt: Prompt) -> Document | None:
        key = digest(prompt)
        return Document(prompt, tuple(self.store[key].tolist())) if key in self.store else None

    def fill(self, prompts: list[Prompt], writer: ReplyWriter, features: Store | None = None) -> list[Document]:
        """A document per prompt, in order. Missing replies are written, and their features go to `features`."""
        missing = [prompt for prompt in prompts if digest(prompt) not in self.store]
        log.info("Replies: %d cached, %d to write.", len(prompts) - len(missing), len(missing))

        def flush_if_due() -> None:  # Replies end in waves, and the last of a wave must not wait for the next.
            for store in (self.store, features):
                if store is not None:
                    store.flush_if_due()

        written = progress(
            "Writing replies", writer.write(missing, flush_if_due), total=len(missing), disable=not missing
        )
        with self.store, features or nullcontext():
            for document, stored in written:
                self.store[digest(document.prompt)] = torch.tensor(document.reply, dtype=torch.int32)
                if features is not None and stored is not None:
                    features[document.key] = stored
        return [document for prompt in prompts if (document := self.get(prompt))]
