"""Turns conversations into a corpus: a document with a reply for every turn, and a reader of their features."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from distill import Document, Prompt, image_key, log, require, tally, terms_of
from distill.data import Conversation, Renderer, Spool, Turn, batches, mean_prefix
from distill.drafters import Corpus
from distill.run import ranks
from distill.samples import LEAST_PREFIX
from distill.targets import ReplyWriter
from eval.inputs import Inputs
from train.data.features import FeatureReader, TargetFeatures
from train.data.remote import FetchedFeatures, RemoteTarget
from train.data.replies import ReplyCache, ReplyMeter, Writer
from train.data.reply_server import ServerWriter
from train.data.turns import Group, Turns, pending_turns

BLOCK = 16384  # Turns in memory at once.
LEAST_SHARE = 2048  # Turns in a block per replica, at least: fewer would not keep its batch full.
_TURN_TOKENS = 1024  # Longer prompts make smaller blocks.
_SAMPLED = 128
NOTHING_TO_LEARN = "No token is supervised: every reply is missing or ends at its first token. Check the prompts."


class CorpusBuilder:
    """Builds corpora with the replies of `replies.source`, and fills the feature cache if that is in use."""

    def __init__(self, inputs: Inputs, remote: RemoteTarget | None = None, meter: ReplyMeter | None = None) -> None:
        """`remote` is the server that has the target's layers, if one does."""
        self.inputs = inputs
        self.remote = remote
        self.meter = meter or ReplyMeter()
        self.writer: Writer | None = None  # Set once a reply is needed, since a server's writer connects at once.

    def from_documents(self, documents: Sequence[Document], key: str | None = None) -> Corpus:
        """Build a corpus from replies that exist already, as logged or as an earlier job stored them."""
        is_long = tally(documents).longest > LEAST_PREFIX  # Or no document has to be read.
        return _corpus(documents, self._feature_reader(documents, sample=documents if is_long else ()), key)

    def from_prompts(self, conversations: Sequence[Conversation], held_out: Container[int] = ()) -> Corpus:
        """Get a reply for every turn. Prompts whose hash, without their terms, is in `held_out` are left out."""
        config = self.inputs.config
        self.meter.prompts = len(conversations)
        turns = Turns(self.inputs.renderer, held_out, config.train.share_prefixes and config.drafter.takes_dialogues)
        if config.replies.source == "logged":
            groups = (group.turns for group in turns.groups(conversations, logged=True))
            logged = logged_documents(groups, self.inputs.pretrained.context_length, config.replies.max_new_tokens)
            corpus = self.from_documents(Spool(document for own in logged for document in turns.documents(own)))
        else:
            self.writer = self.writer or self._open_writer()
            replies = ReplyCache(config.cache.path, self.writer)
            wave = Spool(turns.groups(conversations))
            sizes = (
                size
                for each in wave
                for size in _documents_or_lengths(each, turns, replies, length=config.reply_tokens)
            )
            features = self._feature_reader(sizes, sample=conversations)
            waves = _Waves(turns, self.writer, replies=replies, features=features, meter=self.meter)
            corpus = _corpus(Spool(waves.write(wave)), features)
        lengths = [len(span) for document in corpus.documents for span in document.spans]
        log.info("Corpus: %d replies, %d supervised tokens.", len(lengths), sum(lengths))
        return corpus

    def _open_writer(self) -> Writer:
        config = self.inputs.config
        if config.replies.source == "server":
            servers = self.remote.reply_servers() if self.remote else None
            return ServerWriter(self.inputs, config.reply_tokens, config.reply_seed, servers=servers)
        return ReplyWriter(
            self.inputs.training_target,
            config.sampling,
            config.reply_tokens,
            seed=config.reply_seed,
            batch_size=config.replies.batch_size,
        )

    def _feature_reader(
        self, documents: Iterable[Document | int], sample: Sequence[Document | Conversation]
    ) -> FeatureReader:
        """Open the reader of features. A few prompts of the `sample` show how much of the documents is shared."""
        config = self.inputs.config
        taps = config.drafter.feature_layers(self.inputs.pretrained)
        if self.remote:
            return FetchedFeatures(self.remote, taps)
        features = TargetFeatures(self.inputs.training_target, taps, config.features.taps)
        spread = (sample[index] for index in range(0, len(sample), max(1, len(sample) // _SAMPLED)))
        prompts = [Conversation(each.prompt) if isinstance(each, Document) else each for each in spread]
        features.choose_storage(config.features, config.cache.path, documents, prefix=mean_prefix(prompts))
        return features


def _corpus(documents: Sequence[Document], features: FeatureReader, key: str | None = None) -> Corpus:
    require(documents, NOTHING_TO_LEARN)
    features.complete(documents)
    return Corpus(documents, features, key)


def _documents_or_lengths(group: Group, turns: Turns, replies: ReplyCache, length: int) -> Iterator[Document | int]:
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


@dataclass
class _NextTurns:
    """Renders the user turn that follows a reply, so that the writer can answer it while it holds the history."""

    renderer: Renderer
    replies: ReplyCache
    waiting: dict[Prompt, Conversation]  # By the prompt whose reply they wait for.

    def __call__(self, document: Document) -> Prompt | None:
        conversation = self.waiting.pop(document.prompt, None)
        after = conversation and self.renderer.follow(conversation, document.reply, warns=False)
        if not after or self.replies.get(after.prompt):
            return None
        self.waiting[after.prompt] = after
        return after.prompt


@dataclass
class _Waves:
    """Writes replies in waves, since a later user turn waits for the reply to the one before."""

    turns: Turns
    writer: Writer
    replies: ReplyCache = field(kw_only=True)
    features: FeatureReader = field(kw_only=True)
    meter: ReplyMeter = field(kw_only=True)

    def write(self, wave: Sequence[Group]) -> Iterator[Document]:
        """Yield the documents of the first wave's groups, with all their later turns."""
        turns = self.turns
        parts = Spool[Document]()  # The turns of dialogues that are not finished.
        earlier = dict[int, list[int]]()  # Their places, by the number of the group that continues them.
        while wave:
            following = Spool[Conversation]()
            carried = dict[int, list[int]]()
            for group, own in self._answer(wave):
                answered = group.waiting and self.replies.get(group.waiting.prompt)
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

    def _answer(self, wave: Sequence[Group]) -> Iterator[tuple[Group, list[Document]]]:
        """Yield each group with the documents of its turns. Replies are written a block of groups at a time."""
        size = max(BLOCK, LEAST_SHARE * ranks.replicas())
        for block in batches(wave, size, size * _TURN_TOKENS, size=lambda each: sum(len(t.prompt) for t in each.turns)):
            prompts = [turn.prompt for group in block for turn in group.turns]
            documents = self.replies.fill(prompts, self._configure_writer(block), self.features.store, meter=self.meter)
            written = {document.prompt: document for document in documents}
            for group in block:
                yield group, [written[turn.prompt] for turn in group.turns if turn.prompt in written]

    def _configure_writer(self, block: Sequence[Group]) -> Writer:
        """Give a server writer this block's messages, or a local writer its shared prefixes."""
        writer = self.writer
        if isinstance(writer, ServerWriter):
            writer.chats = {turn.prompt: turn.chat for group in block for turn in group.turns}
            writer.has_answered |= any(map(self.replies.get, writer.chats))
            return writer
        renderer = self.turns.renderer
        long = [each for each in block if self.turns.shares and (len(each.turns) > 1 or each.waiting or each.is_later)]
        trunks = dict[Prompt, Prompt]()
        for group in long:
            prompts = [turn.prompt for turn in group.turns if image_key(turn.prompt) is None]
            for adapter in {terms_of(prompt).adapter for prompt in prompts}:
                alike = [prompt for prompt in prompts if terms_of(prompt).adapter == adapter]
                trunks |= dict.fromkeys(alike, max(alike, key=len))
        waiting = {group.waiting.prompt: group.waiting for group in long if group.waiting}
        growing = (len(each.prompt) + 2 * writer.max_new_tokens * pending_turns(each) for each in waiting.values())
        return replace(
            writer,
            taps=None if self.features.store is None else self.features.taps,
            trunks=trunks,
            # Of a sharded target's ranks, only the first sees the newest replies, and all have to take the same turns.
            follow=None if ranks.target_mesh() else _NextTurns(renderer, self.replies, waiting),
            longest=min(renderer.max_tokens, max(growing, default=0)),
        )


def logged_documents(
    groups: Iterable[list[Turn]], context: int, max_new_tokens: int | None
) -> Iterator[list[Document]]:
    """Yield the documents of each group of logged turns. A reply that is too long is cut, and a prompt never is."""
    cut = 0
    for turns in groups:
        documents = []
        for turn in turns:
            reply = turn.reply or ()
            room = min(context - len(turn.prompt), max_new_tokens or context)
            documents.append(Document(turn.prompt, reply[:room]))
            cut += len(reply) > room
        yield [document for document in documents if document.anchors]
    if cut:
        log.warning("%d logged replies were cut at replies.max_new_tokens, or at the target's context.", cut)
