"""Gets the replies to the training prompts, from the target or from a server, and caches them by content."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from conf.schema import ServerConfig
from distill import Document, Prompt, Sampling, UserError, digest, log, require
from distill.data import Chat, Renderer
from distill.data.chat import as_request
from distill.data.messages import reply_of
from distill.data.rows import BadRow
from distill.engines.client import Client, Refused, concurrently
from distill.job import ranks
from distill.progress import progress
from distill.runtime import needing_memory
from distill.targets import Pretrained, ReplyWriter
from train.data.store import Store

FORMAT_VERSION = 1
_HOPELESS = 20  # After this many refusals and no reply, the fault is not the prompts'.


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
        self.store = Store(root / f"replies-v{FORMAT_VERSION}" / digest(writer.setting), also=digest(exact))
        self.store.sync()

    def get(self, prompt: Prompt) -> Document | None:
        key = digest(prompt)
        return Document(prompt, tuple(self.store[key].tolist())) if key in self.store else None

    def fill(self, prompts: list[Prompt], writer: Writer, features: Store | None = None) -> list[Document]:
        """Return a document per answered prompt, in order. Write missing replies; their features go to `features`."""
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
        self.store.sync()
        return [document for prompt in prompts if (document := self.get(prompt))]


class ServerWriter:
    """Fetches replies from an OpenAI-compatible server. Prompts that the server refuses are left out."""

    def __init__(
        self, config: ServerConfig, renderer: Renderer, target: Pretrained, sampling: Sampling, length: int, seed: int
    ) -> None:
        self.config, self.renderer, self.sampling, self.seed = config, renderer, sampling, seed
        self.client, self.size = Client(str(config.url), config), target.config.vocab_size
        self.chats: dict[Prompt, Chat | None] = {}  # What the chat API is sent for each prompt.
        self.has_served = False  # Whether the server has given a reply with these settings, in any job.
        self._other_template = False
        # A server fills in its own top-k and min-p unless told, and the replies must follow the run's sampling.
        self._body: dict[str, Any] = asdict(sampling) | {"top_k": sampling.top_k or -1, "min_p": 0}
        self._body["max_tokens"] = length
        self._body |= {"model": self.client.model(), "skip_special_tokens": False}
        if config.api == "completions":  # vLLM's way to ask for the reply's ids, and llama.cpp's.
            self._body |= {"return_token_ids": True, "logprobs": 1}
        self.setting = {
            "server": self._body | config.extra | {"api": config.api, "seed": None if sampling.greedy else seed},
            "weights": target.fingerprint,
            "tokenizer": digest(renderer.tokenizer.get_vocab()),
            "template": renderer.key,
        }

    def write(self, prompts: Sequence[Prompt], after_step: Callable[[], None]) -> Iterator[tuple[Document, None]]:
        refusals = []
        for result in concurrently(self._fetch, prompts, self.config.concurrency, after_step):
            if isinstance(result, Document):
                self.has_served = True
                yield result, None
                continue
            refusals.append(result)
            hopeful = self.has_served or len(refusals) < min(_HOPELESS, len(prompts))
            require(hopeful, f"Every request is refused. {result} server.extra.<field>=null drops a field.")
        if refusals:
            log.warning("%d prompts got no reply, and are left out. The first: %s", len(refusals), refusals[0])
        if self._other_template:
            log.warning("The server's prompts have other lengths than ours: its template or tokenizer differs.")

    def _fetch(self, prompt: Prompt) -> Document | Refused:
        chat, body = self.chats.get(prompt), self._body | {"seed": int(digest([self.seed, prompt])[:7], 16)}
        if self.config.api == "chat":
            if chat is None or not self.renderer.template.applies(chat):
                fix = "Unset server.api."
                raise UserError(f"The chat API takes messages, and the data holds token ids or raw text. {fix}")
            options = self.renderer.template.options | chat.options
            body |= {"messages": as_request(chat).messages, "tools": chat.tools}
            body["chat_template_kwargs"] = options or None
        else:
            body["prompt"] = prompt
        body = {key: value for key, value in (body | self.config.extra).items() if value is not None}
        try:
            response = self.client.json("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
            usage, choice = response.get("usage") or {}, response["choices"][0]
            self._other_template |= usage.get("prompt_tokens", len(prompt)) != len(prompt)
            if choice.get("finish_reason") in ("abort", "error", "content_filter"):
                return Refused(f"The server ended a reply with {choice['finish_reason']}.")
            if chat is not None and "messages" in body:
                answered = Chat([*chat.messages, reply_of(choice)], (), chat.tools, chat.options)
                return Document(prompt, self.renderer.reply(answered, len(chat.messages), prompt))
            return Document(prompt, self._ids(prompt, choice, usage.get("completion_tokens")))
        except Refused as refusal:
            return refusal
        except BadRow as reason:
            return Refused(f"The reply is unusable: {reason}.")
        except (LookupError, TypeError, AttributeError):
            raise UserError(f"{self.client.root} does not answer as an OpenAI server does. Check server.url.") from None

    def _ids(self, prompt: Prompt, choice: dict[str, Any], count: int | None) -> tuple[int, ...]:
        """Return a reply's token ids: the server's if it lists all, as text does not always tokenise back to them."""
        scored = (choice.get("logprobs") or {}).get("content") or ()
        ids = choice.get("token_ids") or [token.get("id") for token in scored]
        # The count may include an end token that the list does not.
        unlisted = choice.get("finish_reason") == "stop" and self.renderer.stop_tokens.isdisjoint(ids[-1:])
        if not ids or None in ids or len(ids) + unlisted < (count or 0):
            ids = self.renderer.continuation(prompt, choice["text"])
        known = all(0 <= token < self.size for token in ids)
        require(known, "The server's token ids are not the target's. Check server.model.")
        ended = choice.get("finish_reason") == "stop" and self.renderer.stop_tokens.isdisjoint(ids[-1:])
        return (*ids, *(self.renderer.end_of_turn if ended else ()))
