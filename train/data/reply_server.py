"""Fetches replies from an OpenAI-compatible server, and trusts none before it has checked it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from distill import Document, Prompt, UserError, digest, log, require, strip_marks, terms_of
from distill.data import BadRow, Chat, append_reply, has_reply, parse_choice, request_flags, request_form
from distill.engines import engine_of, engines, sampling_fields, terms_fields
from distill.engines.base import Engine
from distill.engines.client import Client, Refused, Unusable, concurrently
from distill.marks import Terms
from distill.run import ranks
from distill.sampling import NO_PENALTIES
from eval.inputs import Inputs

_HOPELESS = 20  # After this many failures and no reply, the fault is not the prompts'.
# A response may hold each token with its log-probabilities.
_BYTES = 1 << 20
_BYTES_PER_TOKEN = 1 << 12

Tidy = Callable[[dict[str, Any]], object]


class ReplyServers:
    """Holds the running servers that a writer asks. One rank alone asks, so that `server.concurrency` holds for all."""

    askers: Sequence[int] = (0,)  # The ranks that ask.
    fix = "Check server.url and its log."
    unsent: Sequence[str] = ()  # The fields of a request that these servers are known not to need.

    def __init__(self, clients: Sequence[Client], tidy: Tidy = lambda _: None) -> None:
        """`tidy` is given each response, to delete what the server has left for it."""
        self._clients = clients
        self.tidy = tidy

    def clients(self) -> Sequence[Client]:
        return self._clients

    def model(self) -> str:
        """Return the model's name, under which its replies are cached."""
        return self._clients[0].model()


class ServerWriter:
    """Fetches replies. A prompt is left out if the server refuses it, or gives no usable reply in all its tries."""

    def __init__(self, inputs: Inputs, length: int, seed: int, *, servers: ReplyServers | None = None) -> None:
        """Set up the requests, to these servers or else to `server.url`."""
        target = inputs.pretrained
        self.config = config = inputs.config.server
        self.renderer = renderer = inputs.renderer
        self.sampling = sampling = inputs.config.sampling
        self.seed = seed
        self._servers = servers or ReplyServers([Client(str(config.url), config)])
        self.askers = len(self._servers.askers)
        self._clients: Sequence[Client] = ()  # Set once a reply is missing, since the servers may have to start.
        self._turns = itertools.count()
        self.size = target.config.vocab_size
        self.context = target.context_length
        limits = map(({"max_tokens": length} | config.extra).get, ("max_completion_tokens", "n_predict", "max_tokens"))
        self.length = next((limit for limit in limits if isinstance(limit, int) and limit > 0), self.context)
        self.max_bad_share = inputs.config.data.max_bad_share
        self._prompts = 0
        self.chats: dict[Prompt, Chat | None] = {}  # What the chat API is sent for each prompt.
        self.has_answered = False  # Whether the server has given a reply with these settings, in any job.
        self._other_template = False
        self._left_out = Counter[str]()
        # A server fills in its own top-k, min-p and penalties unless told, and the replies must follow the run's.
        self._body: dict[str, Any] = asdict(sampling) | {"top_k": sampling.top_k or -1, "min_p": 0}
        self._body |= {"max_tokens": length, "model": self._servers.model(), "skip_special_tokens": False}
        if config.api == "completions":  # vLLM's way to ask for the reply's ids, and llama.cpp's.
            self._body |= {"return_token_ids": True, "logprobs": 1}
        asked = self._body | config.extra | {"api": config.api, "seed": None if sampling.greedy else seed}
        self.setting = {
            "server": NO_PENALTIES | asked,
            "weights": target.fingerprint,
            "tokenizer": digest(renderer.tokenizer.get_vocab()),
            "template": renderer.key,
        }
        # Replies that were cached without asking for no penalties still hold, if the target has none by default.
        self.earlier_setting = self.setting if target.default_penalties else self.setting | {"server": asked}

    def share(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Return the prompts whose replies this rank fetches."""
        askers = self._servers.askers
        return prompts[askers.index(ranks.rank()) :: len(askers)] if ranks.rank() in askers else []

    def write(self, prompts: Sequence[Prompt], after_step: Callable[[], None]) -> Iterator[tuple[Document, None]]:
        failures = list[UserError]()
        self._prompts += max(len(prompts), len(self.chats) // self.askers)  # Cached and earlier ones count.
        if not prompts:
            return
        self._clients = self._servers.clients()
        for result in concurrently(
            self._fetch, prompts, self.config.concurrency * len(self._clients), while_waiting=after_step
        ):
            if isinstance(result, Document):
                self.has_answered = True
                yield result, None
                continue
            failures.append(result)
            self._left_out[result.kind if isinstance(result, Unusable) else "refused"] += 1
            if not self.has_answered and len(failures) >= min(_HOPELESS, len(prompts)):
                is_refused = self._left_out.keys() == {"refused"}
                fix = "server.extra.<field>=null drops a field." if is_refused else self._servers.fix
                raise UserError(f"Every request is {'refused' if is_refused else 'answered badly'}. {result} {fix}")
            if self.has_answered:  # Until then, the message above may yet say more.
                self._require_enough(result)
        if failures:
            self._require_enough(failures[-1])
            log.warning("%d prompts got no reply, and are left out. The first: %s", len(failures), failures[0])
        if self._other_template:
            log.warning("The server's prompts have other lengths than ours: its template or tokenizer differs.")

    def _require_enough(self, failure: UserError) -> None:
        """Stop if more than `data.max_bad_share` of the prompts have no reply, whatever the causes."""
        missing = self._left_out.total()
        most = self.max_bad_share
        fault = f"{missing} of {self._prompts} prompts got no usable reply; data.max_bad_share is {most}."
        fix = "The good replies are cached, and the same command asks for the others again."
        require(missing <= most * self._prompts, f"{fault} {failure} {fix}")

    def faults(self) -> dict[str, dict[str, int]]:
        """Count, by cause, the requests that were tried again and the prompts that got no reply."""
        return {"retried": dict(sum((c.retried for c in self._clients), Counter())), "left_out": dict(self._left_out)}

    def is_usable(self, document: Document) -> bool:
        """Return whether a reply has words and fits. One cached by an earlier release may not."""
        has_words = not self.renderer.stop_tokens.issuperset(document.reply)
        return has_words and len(document.reply) <= self._room(document.prompt) + 1

    def _room(self, prompt: Prompt) -> int:
        return min(terms_of(prompt).limit(self.length), self.context - len(prompt))

    def _fetch(self, prompt: Prompt) -> Document | Refused | Unusable:
        chat = self.chats.get(prompt)
        body = self._body | self._sampling | {"seed": int(digest([self.seed, prompt])[:7], 16)}
        terms = terms_of(prompt)
        body["max_tokens"] = min(terms.limit(body["max_tokens"]), self.context - len(prompt))  # A server refuses more.
        if self.config.api == "chat":
            if chat is None or not self.renderer.template.applies(chat):
                fix = "Unset server.api."
                raise UserError(f"The chat API takes messages, and the data holds token ids or raw text. {fix}")
            options = self.renderer.template.options | chat.options
            body |= {"messages": request_form(chat).messages, "tools": chat.tools} | request_flags(chat)
            body |= {"chat_template_kwargs": options or None, "tool_choice": chat.tools and self._tool_choice}
        else:
            chat = None
            body["prompt"] = strip_marks(prompt)
        client = self._clients[next(self._turns) % len(self._clients)]
        if chat and terms.grammar and terms.grammar.kind == "json":  # Not every chat API takes its engine's own field.
            body |= terms_fields(Terms(grammar=terms.grammar), None, client)
            terms = replace(terms, grammar=None)
        body |= {"model": client.model()} | terms_fields(terms, self._engine, client)
        body |= dict.fromkeys(self._servers.unsent) | self.config.extra
        body = {key: value for key, value in body.items() if value is not None}
        path = "/v1/chat/completions" if chat else "/v1/completions"
        limit = _BYTES + _BYTES_PER_TOKEN * self.length + 16 * len(prompt)
        try:
            return client.request_checked(path, body, partial(self._document, prompt, chat), max_bytes=limit)
        except (Refused, Unusable) as failure:
            return failure

    @cached_property
    def _engine(self) -> str | None:
        with suppress(UserError):
            return engine_of(self._clients[0])
        return None

    @property
    def _sampling(self) -> dict[str, Any]:
        return sampling_fields(self.sampling, self._engine)

    @property
    def _tool_choice(self) -> str | None:
        return engines()[self._engine].tool_choice if self._engine else Engine.tool_choice

    def _document(self, prompt: Prompt, chat: Chat | None, response: dict[str, Any]) -> Document:
        """Check a response and return its reply, or raise `Unusable`."""
        self._servers.tidy(response)
        try:
            usage = response.get("usage") or {}
            choice = response["choices"][0]
            if (ending := choice.get("finish_reason")) in ("abort", "error"):
                raise Unusable("aborted", f"The server ended a reply with {ending}.")
            if ending == "content_filter":
                raise Refused("The server ended a reply with content_filter.")
            count = usage.get("completion_tokens") or 0
            reply, is_exact = self._chat_ids(prompt, chat, choice) if chat else self._ids(prompt, choice, count)
            # Text can take a few more tokens than the server wrote it with.
            is_long = max(count, len(reply) - 1 if is_exact else 0.8 * len(reply) - 8) > self.length
        except BadRow as reason:
            raise Unusable("malformed", f"The reply is unusable: {reason}.") from None
        except (LookupError, TypeError, AttributeError):
            client = self._clients[0]
            fault = f"{client.root} does not answer as an OpenAI server does: {client.quote(str(response))}."
            raise Unusable("malformed", fault) from None
        if is_long:
            raise Unusable("too long", f"A reply is longer than the {self.length} tokens that were asked for.")
        room = self._room(prompt)
        fits = len(reply) <= room + (reply[-1:] == self.renderer.end_of_turn and len(prompt) + room < self.context)
        document = Document(prompt, reply if fits else reply[:room])
        if not self.is_usable(document):
            raise Unusable("empty", "A reply is empty.")
        self._other_template |= usage.get("prompt_tokens", len(prompt)) != len(prompt)
        return document

    def _chat_ids(self, prompt: Prompt, chat: Chat, choice: dict[str, Any]) -> tuple[tuple[int, ...], bool]:
        answered = append_reply(chat, parse_choice(choice))
        is_empty = not has_reply(answered.messages[-1])
        return () if is_empty else self.renderer.reply(answered, len(answered.messages) - 1, prompt), False

    def _ids(self, prompt: Prompt, choice: dict[str, Any], count: int) -> tuple[tuple[int, ...], bool]:
        """Return a reply's ids, and whether they are the server's own. Text does not always tokenise back to those."""
        scored = (choice.get("logprobs") or {}).get("content") or ()
        ids = choice.get("token_ids") or [token.get("id") for token in scored]
        # The count may include an end token that the list does not.
        unlisted = choice.get("finish_reason") == "stop" and self.renderer.stop_tokens.isdisjoint(ids[-1:])
        is_exact = bool(ids) and None not in ids and len(ids) + unlisted >= count
        if not is_exact:
            ids = self.renderer.continuation(prompt, choice["text"]) if choice["text"].strip() else ()
        if not all(type(token) is int for token in ids):
            raise BadRow("its token ids are not integers")
        known = all(0 <= token < self.size for token in ids)
        require(known, "The server's token ids are not the target's. Check server.model.")
        may_be_cut = terms_of(prompt).stop  # A stop string has the same finish reason, and no end token.
        ended = choice.get("finish_reason") == "stop" and self.renderer.stop_tokens.isdisjoint(ids[-1:])
        ended = ended and not may_be_cut
        return (*ids, *(self.renderer.end_of_turn if ended else ())), is_exact
