"""Turns conversations into a corpus: a document with a reply for every turn, and the source of their features."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.schema import FeaturesConfig
from distill import Document, Prompt, image_key, log, require
from distill.data import Conversation, Spool, Turn
from distill.data.rows import batches
from distill.drafters import Corpus
from distill.run import ranks
from distill.targets import ReplyWriter
from train.data.features import FeatureSource
from train.data.replies import OnReply, ReplyCache
from train.data.reply_server import ServerWriter
from train.data.turns import Group, Turns, pending_turns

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

    def from_writer(self, conversations: Sequence[Conversation], turns: Turns, writer: Writer, length: int) -> Corpus:
        """Build a corpus from replies of up to `length` tokens. The writer supplies those that the cache lacks."""
        return self._completed(Spool(self._written(conversations, turns, writer, length)))

    def _choose_storage(self, documents: Iterable[Document | int]) -> None:
        self.features.choose_storage(self.settings.mode, self.root, self.settings.max_gb, documents)

    def _completed(self, documents: Sequence[Document], key: str | None = None) -> Corpus:
        require(documents, NOTHING_TO_LEARN)
        self.features.complete(documents)
        return Corpus(documents, self.features, key)

    def _written(
        self, conversations: Sequence[Conversation], turns: Turns, writer: Writer, length: int
    ) -> Iterator[Document]:
        """Yield the documents in waves, since a later user turn waits for the reply to the one before."""
        replies = ReplyCache(self.root, writer)
        wave = Spool(turns.groups(conversations))
        parts = Spool[Document]()
        self._choose_storage(size for group in wave for size in self._expected(group, turns, replies, length))
        size = max(_BLOCK, _LEAST_SHARE * ranks.replicas())
        earlier = dict[int, list[int]]()
        while wave:
            following = Spool[Conversation]()
            carried = dict[int, list[int]]()
            for block in batches(wave, size, size * _TURN_TOKENS, lambda g: sum(len(t.prompt) for t in g.turns)):
                prompts = [t.prompt for g in block for t in g.turns]
                writer = self._for(block, writer, turns, replies)
                written = {d.prompt: d for d in replies.fill(prompts, writer, self.features.store, self.on_reply)}
                for group in block:
                    own = [written[turn.prompt] for turn in group.turns if turn.prompt in written]
                    answered = group.waiting and replies.get(group.waiting.prompt)
                    if group.waiting and answered and (after := turns.renderer.follow(group.waiting, answered.reply)):
                        following.append(after)
                        if turns.shares:  # The dialogue is put together once its last turn has a reply.
                            places = range(len(parts), len(parts) + len(own))
                            carried[len(following) - 1] = [*earlier.get(group.number, ()), *places]
                            for document in own:
                                parts.append(document)
                            continue
                    yield from turns.documents([*(parts[place] for place in earlier.get(group.number, ())), *own])
            wave = Spool(turns.groups(following, merges=False))
            earlier = carried

    @staticmethod
    def _expected(group: Group, turns: Turns, replies: ReplyCache, length: int) -> Iterator[Document | int]:
        """Yield a group's documents, or for those that are not written yet, about the most tokens that they have."""
        cached = [replies.get(turn.prompt) for turn in group.turns]
        pending = pending_turns(group.waiting) if group.waiting else 0
        sizes = [len(turn.prompt) for turn in group.turns]
        if all(cached) and not pending:
            yield from turns.documents(list(filter(None, cached)))
        elif turns.shares:
            yield max(sizes, default=0) + length * (len(sizes) + 2 * pending)
        else:
            yield from (document or size + length for document, size in zip(cached, sizes, strict=True))
            yield sum(max(sizes, default=0) + 2 * length * (turn + 1) for turn in range(pending))

    def _for(self, block: Sequence[Group], writer: Writer, turns: Turns, replies: ReplyCache) -> Writer:
        """Tell the writer what it can use of a block: the chats, or which turns share their history."""
        if isinstance(writer, ServerWriter):
            writer.chats = {turn.prompt: turn.chat for group in block for turn in group.turns}
            writer.has_served |= any(map(replies.get, writer.chats))
            return writer
        long = [group for group in block if turns.shares and (len(group.turns) > 1 or group.waiting or group.is_later)]
        prompts = [[turn.prompt for turn in group.turns if image_key(turn.prompt) is None] for group in long]
        waiting = {group.waiting.prompt: group.waiting for group in long if group.waiting}

        def follow(document: Document) -> Prompt | None:
            conversation = waiting.pop(document.prompt, None)
            after = conversation and turns.renderer.follow(conversation, document.reply, warns=False)
            if not after or replies.get(after.prompt):
                return None
            waiting[after.prompt] = after
            return after.prompt

        trunks = {prompt: trunk for own in prompts if own for trunk in [max(own, key=len)] for prompt in own}
        growing = (len(c.prompt) + 2 * writer.max_new_tokens * pending_turns(c) for c in waiting.values())
        longest = min(turns.renderer.max_tokens, max(growing, default=0))
        taps = None if self.features.store is None else self.features.taps
        # Of a sharded target's ranks, only the first sees the newest replies, and all have to take the same turns.
        return replace(
            writer, taps=taps, trunks=trunks, follow=None if ranks.target_mesh() else follow, longest=longest
        )


def documents_from_logs(turns: Iterable[Turn], context: int, max_new_tokens: int | None) -> Iterator[Document]:
    """Yield a document for each logged turn. A reply that is too long loses its end; its prompt is never cut."""
    return itertools.chain.from_iterable(logged_groups(([turn] for turn in turns), context, max_new_tokens))


def logged_groups(groups: Iterable[list[Turn]], context: int, max_new_tokens: int | None) -> Iterator[list[Document]]:
    """Do the same as `documents_from_logs` for each group of turns."""
    cut = 0
    for turns in groups:
        rooms = (min(room, max_new_tokens or room) for room in (context - len(turn.prompt) for turn in turns))
        documents = [Document(turn.prompt, (turn.reply or ())[:room]) for turn, room in zip(turns, rooms, strict=True)]
        cut += sum(len(kept.reply) < len(turn.reply or ()) for kept, turn in zip(documents, turns, strict=True))
        yield [document for document in documents if document.anchors]
    if cut:
        log.warning("%d logged replies were cut at replies.max_new_tokens, or at the target's context.", cut)
