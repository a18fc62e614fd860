"""Turns conversations into a corpus: a document with a reply for every turn, and the source of their features."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.schema import FeaturesConfig
from distill import Document, log, require
from distill.data import Chat, Conversation, Spool, Turn
from distill.data.render import Renderer, has_reply
from distill.data.rows import batches
from distill.drafters import Corpus
from distill.job import ranks
from distill.targets import ReplyWriter
from train.data.features import FeatureSource
from train.data.replies import OnReply, ReplyCache
from train.data.server import ServerWriter

_BLOCK = 16384  # Turns in memory at once.
_TURN_TOKENS = 1024  # Longer prompts make smaller blocks.
_LEAST_SHARE = 2048  # Turns in a block per replica, at least: fewer would not keep its batch full.
NOTHING_TO_LEARN = "No token is supervised: every reply is missing or ends at its first token. Check the prompts."
Writer = ReplyWriter | ServerWriter


@dataclass
class CorpusBuilder:
    """Builds a corpus from replies of any source, and fills the feature cache under `root` if that is in use."""

    features: FeatureSource
    settings: FeaturesConfig
    root: Path
    on_reply: OnReply = lambda *_: None

    def from_documents(self, documents: Sequence[Document], key: str | None = None) -> Corpus:
        """Build a corpus from replies that exist already, as logged or as an earlier job stored them."""
        self._choose_storage(documents)
        return self._completed(documents, key)

    def from_writer(self, conversations: Sequence[Conversation], turns: "Turns", writer: Writer, length: int) -> Corpus:
        """Build a corpus from replies of up to `length` tokens. The writer supplies those that the cache lacks."""
        return self._completed(Spool(d for d in self._written(conversations, turns, writer, length) if d.anchors))

    def _choose_storage(self, documents: Iterable[Document | int]) -> None:
        self.features.choose_storage(self.settings.mode, self.root, self.settings.max_gb, documents)

    def _completed(self, documents: Sequence[Document], key: str | None = None) -> Corpus:
        require(documents, NOTHING_TO_LEARN)
        self.features.complete(documents)
        return Corpus(documents, self.features, key)

    def _written(
        self, conversations: Sequence[Conversation], turns: "Turns", writer: Writer, length: int
    ) -> Iterator[Document]:
        """Yield the documents in waves, since a later user turn waits for the reply to the one before."""
        replies, wave = ReplyCache(self.root, writer), Spool(turns.of(conversations))
        waiting = Spool(c for c in conversations if _pending(c))
        expected = (replies.get(turn.prompt) or len(turn.prompt) + length for turn in wave)
        later = sum(len(c.prompt) + 2 * length * (turn + 1) for c in waiting for turn in range(_pending(c)))
        self._choose_storage(itertools.chain(expected, [later]))
        size = max(_BLOCK, _LEAST_SHARE * ranks.replicas())
        while wave or waiting:
            for block in batches(wave, size, size * _TURN_TOKENS, lambda turn: len(turn.prompt)):
                if isinstance(writer, ServerWriter):
                    writer.chats = {turn.prompt: turn.chat for turn in block}
                    writer.has_served |= any(map(replies.get, writer.chats))
                else:
                    writer = replace(writer, taps=None if self.features.store is None else self.features.taps)
                yield from replies.fill([turn.prompt for turn in block], writer, self.features.store, self.on_reply)
            answered = ((c, document) for c in waiting if (document := replies.get(c.prompt)))
            following = Spool(filter(None, (turns.renderer.follow(c, document.reply) for c, document in answered)))
            wave, waiting = Spool(turns.of(following)), Spool(c for c in following if _pending(c))


def documents_from_logs(turns: Iterable[Turn], context: int, max_new_tokens: int | None) -> Iterator[Document]:
    """Yield a document for each logged turn. A reply that is too long loses its end; its prompt is never cut."""
    cut = 0
    for turn in turns:
        reply, room = turn.reply or (), context - len(turn.prompt)
        document = Document(turn.prompt, reply[: min(room, max_new_tokens or room)])
        cut += len(document.reply) < len(reply)
        if document.anchors:
            yield document
    if cut:
        log.warning("%d logged replies were cut at replies.max_new_tokens, or at the target's context.", cut)


class Turns:
    """Lists the turns to learn from. Each counts once, although logs repeat a conversation's history in every row."""

    def __init__(self, renderer: Renderer, held_out: Container[int]) -> None:
        self.renderer, self._held_out = renderer, held_out

    def of(self, conversations: Sequence[Conversation], logged: bool = False) -> Iterator[Turn]:
        # A row's own response goes before its copies in later rows' history, which may have lost their reasoning.
        answered = {hash(c.prompt) for c in conversations if _ends_in_reply(c)} if logged else ()
        passes, seen = Counter[int](), set()
        for conversation in conversations:
            passes[row := hash(repr(conversation))] += 1  # A weighted source repeats whole rows, on purpose.
            for turn in self.renderer.turns(conversation, logged):
                prompt = hash(turn.prompt)
                key, is_copy = hash((prompt, logged and turn.reply, passes[row])), turn.prompt != conversation.prompt
                if not (key in seen or prompt in self._held_out or (is_copy and prompt in answered)):
                    seen.add(key)
                    yield turn


def _ends_in_reply(conversation: Conversation) -> bool:
    chat = conversation.content
    return isinstance(chat, Chat) and chat.messages[-1]["role"] == "assistant" and has_reply(chat.messages[-1])


def _pending(conversation: Conversation) -> int:
    return len(conversation.content.pending) if isinstance(conversation.content, Chat) else 0
