"""Builds what training needs from a config: the corpus and the trainer."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch

from conf.runs import first_settings_of
from conf.schema import TrainConfig
from conf.sources import DRAWINGS, SELF, sources_of
from distill import Document, digest, file_digest, log
from distill.data import Conversation, Spool, Turn, files_of
from distill.drafters import Corpus, checked_taps, planned_traits
from distill.engines import engines
from distill.objectives.base import Teacher
from distill.objectives.loss import Loss
from distill.objectives.states import StateLoss
from distill.runtime import needing_memory
from distill.targets import ReplyWriter
from eval.inputs import Inputs
from train.data.corpus import CorpusBuilder, Turns, Writer, documents_from_logs
from train.data.features import FeatureSource
from train.data.server import ServerWriter
from train.step import Trainer


class TrainingInputs(Inputs):
    """Extends `Inputs` with what training needs: the taps, the corpus and the trainer."""

    @cached_property
    def taps(self) -> tuple[int, ...]:
        """Return the target layers that the draft reads. The recipe may refuse the target here."""
        return self.config.drafter.feature_layers(self.source)

    def check(self) -> None:
        """Refuse a target, a recipe or an engine that cannot work together, before any weights load."""
        config, settings, _ = self.config, self.config.eval, self.taps
        if config.serve.engine:
            ours = {"eval.tree_nodes": settings.tree_nodes, "eval.min_confidence": settings.min_confidence}
            ours["eval.block_verification"] = settings.block_verification and not config.sampling.greedy
            draft = planned_traits(config.drafter, self.source)
            engines()[config.serve.engine].check(draft, self.source, max(settings.depths), config.sampling, ours)
        if config.features.taps:
            checked_taps(config.features.taps, self.source)

    @cached_property
    def prompts_key(self) -> str:
        """Hash all that reading the prompts depends on. Files count by their bytes, and hub data sets by name."""
        config, sections = self.config, {"data": self.config.data, "eval": self.config.eval}
        sources = [source for name, section in sections.items() if section.path for source in sources_of(section, name)]
        stored = (source for source in sources if source.path not in (SELF, DRAWINGS))
        files = [(str(path), file_digest(path)) for source in stored for path in files_of(source) or ()]
        limits = config.eval.limit, config.data.max_bad_share, self.renderer.max_tokens
        return digest([first_settings_of(config), limits, self.renderer.key, self.source.tokenizer_key, files])

    def corpus_builder(self) -> CorpusBuilder:
        features = FeatureSource(self.training_target, self.taps, self.config.features.taps)
        return CorpusBuilder(features, self.config.features, Path(self.config.cache.dir).expanduser(), self.on_reply)

    def on_reply(self, document: Document, is_last: bool) -> None:
        """Take note of a reply that this rank has just written."""

    def corpus(self, conversations: Sequence[Conversation], held_out: Container[int] = ()) -> Corpus:
        """Get a reply for every turn from `replies.source`. Prompts whose hash is in `held_out` are left out."""
        builder, turns = self.corpus_builder(), Turns(self.renderer, held_out)
        if self.config.replies.source == "logged":
            corpus = builder.from_documents(Spool(self.logged_documents(turns.of(conversations, logged=True))))
        else:
            corpus = builder.from_writer(conversations, turns, self.writer, self.config.reply_tokens)
        supervised = sum(len(document.anchors) for document in corpus.documents)
        log.info("Corpus: %d replies, %d supervised tokens.", len(corpus.documents), supervised)
        return corpus

    def logged_documents(self, turns: Iterable[Turn]) -> Iterator[Document]:
        return documents_from_logs(turns, self.source.context_length, self.config.replies.max_new_tokens)

    @cached_property
    def writer(self) -> Writer:
        config = self.config
        settings = config.sampling, config.reply_tokens, config.reply_seed
        if config.replies.source == "server":
            return ServerWriter(config.server, self.renderer, self.source, *settings, config.data.max_bad_share)
        return ReplyWriter(self.training_target, *settings, config.replies.batch_size)

    @needing_memory("while building the draft", "Lower drafter.layers or drafter.vocab_size, or raise target.shards.")
    def trainer(self, corpus: Corpus, train: TrainConfig | None = None) -> Trainer:
        """Build the draft, its loss and its optimisers. `train` replaces the config's section of that name."""
        config, recipe, train = self.config, self.config.drafter, train or self.config.train
        torch.manual_seed(config.seed)
        drafter = recipe.build(self.target, corpus)
        teacher = Teacher(self.training_target, drafter.vocabulary, config.sampling, train.greedy_temperature)
        states = StateLoss.for_corpus(train.state_weight, corpus) if train.state_weight else None
        loss = Loss(config.objective, teacher, recipe.depth, train.depth_decay, train.chunk, train.on_policy, states)
        lr, deepening = train.lr or recipe.default_lr, recipe.deepening(max(config.eval.depths))
        return Trainer(drafter, loss, corpus, train, lr, config.seed, config.distributed.fsdp, deepening)
