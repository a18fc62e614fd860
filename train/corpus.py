"""From conversations to training documents: a reply for every turn, and the source of their features."""

import itertools
import logging
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from conf import ranks
from conf.schema import Config
from distill.batch import Document
from distill.data.conversation import Chat, Conversation, Turn
from distill.data.render import Renderer, has_reply
from distill.data.spool import Spool
from distill.drafters.base import Corpus
from distill.errors import require
from distill.generation import ReplyWriter
from distill.pretrained import Pretrained
from distill.target import Target
from eval.inputs import renderer_of
from train.features import FeatureSource
from train.replies import ReplyCache
from train.server import ServerWriter

log = logging.getLogger(__name__)

_BLOCK = 16384  # Turns in memory at once.
_LEAST_SHARE = 2048  # Of those, per replica: fewer would not keep its batch full.
NOTHING_TO_LEARN = "No token is supervised: every reply is missing or ends at its first token. Check the prompts."


def build_corpus(
    config: Config, target: Target, conversations: Sequence[Conversation], held_out: Container[int] = ()
) -> Corpus:
    root = Path(config.cache.dir).expanduser()
    features = _features(config, target)
    turns = _Turns(renderer_of(config, target.source), held_out)
    if config.replies.source == "logged":
        documents = Spool(logged_documents(config, target.source, turns.of(conversations, logged=True)))
        features.choose_storage(config.features.mode, root, config.features.max_gb, documents)
    else:
        documents = Spool(d for d in _written(config, target, conversations, turns, features) if d.anchors)
    require(documents, NOTHING_TO_LEARN)
    features.complete(documents)
    log.info("Corpus: %d replies, %d supervised tokens.", len(documents), sum(len(d.anchors) for d in documents))
    return Corpus(documents, features)


def restored_corpus(config: Config, target: Target, documents: Sequence[Document], key: str) -> Corpus:
    features = _features(config, target)
    features.choose_storage(
        config.features.mode, Path(config.cache.dir).expanduser(), config.features.max_gb, documents
    )
    features.complete(documents)
    return Corpus(documents, features, key)


def _features(config: Config, target: Target) -> FeatureSource:
    return FeatureSource(target, config.drafter.feature_layers(target.source), config.features.taps)


def logged_documents(config: Config, target: Pretrained, turns: Iterable[Turn]) -> Iterator[Document]:
    """A reply that is too long loses its end. Its context is never cut."""
    cut = 0
    for turn in turns:
        reply, room = turn.reply or (), target.context_length - len(turn.prompt)
        document = Document(turn.prompt, reply[: min(room, config.replies.max_new_tokens or room)])
        cut += len(document.reply) < len(reply)
        if document.anchors:
            yield document
    if cut:
        log.warning("%d logged replies were cut at replies.max_new_tokens, or at the target's context.", cut)


class _Turns:
    """Logs repeat a conversation's history in every row, and each of its turns should count once."""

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


def _written(
    config: Config,
    target: Target,
    conversations: Sequence[Conversation],
    turns: _Turns,
    features: FeatureSource,
) -> Iterator[Document]:
    """In waves, since a later user turn waits for the reply to the one before."""
    root, length = Path(config.cache.dir).expanduser(), config.reply_tokens
    writer: ReplyWriter | ServerWriter
    if config.replies.source == "server":
        writer = ServerWriter(config.server, turns.renderer, target.source, config.sampling, length, config.reply_seed)
    else:
        writer = ReplyWriter(target, config.sampling, length, config.reply_seed, config.replies.batch_size)
    replies, wave = ReplyCache(root, writer), Spool(turns.of(conversations))
    waiting = Spool(c for c in conversations if _pending(c))
    expected = (replies.get(turn.prompt) or len(turn.prompt) + length for turn in wave)
    later = sum(len(c.prompt) + 2 * length * (turn + 1) for c in waiting for turn in range(_pending(c)))
    features.choose_storage(config.features.mode, root, config.features.max_gb, itertools.chain(expected, [later]))
    size = max(_BLOCK, _LEAST_SHARE * ranks.replicas())
    while wave or waiting:
        for first in range(0, len(wave), size):
            block = list(wave[first : first + size])
            if isinstance(writer, ServerWriter):
                writer.chats = {turn.prompt: turn.chat for turn in block}
                writer.has_served |= any(map(replies.get, writer.chats))
            else:
                writer = replace(writer, taps=None if features.store is None else features.taps)
            yield from replies.fill([turn.prompt for turn in block], writer, features.store)
        answered = ((c, document) for c in waiting if (document := replies.get(c.prompt)))
        following = Spool(filter(None, (turns.renderer.follow(c, document.reply) for c, document in answered)))
        wave, waiting = Spool(turns.of(following)), Spool(c for c in following if _pending(c))


def _pending(conversation: Conversation) -> int:
    return len(conversation.content.pending) if isinstance(conversation.content, Chat) else 0
