"""Builds what training needs from a config: the corpus and the trainer."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from conf.runs import first_settings_of
from conf.schema import TrainConfig
from conf.sources import SELF, local_files
from distill import Document, Finding, Prompt, digest, file_digest, log, read_json, require, write_json
from distill.data import Conversation, Spool, Turn
from distill.drafters import Corpus, checked_taps, planned_traits
from distill.engines import engines
from distill.objectives.base import Teacher
from distill.objectives.loss import Loss
from distill.objectives.states import StateLoss
from distill.run.origin import fingerprint_of
from distill.runtime import Runtime, needing_memory
from distill.targets import Pretrained, ReplyWriter, Target
from distill.targets.ends import Ends
from eval.inputs import Inputs
from eval.rivals import named_rivals
from train.data.corpus import CorpusBuilder, Writer, documents_from_logs, logged_groups
from train.data.features import FeatureSource
from train.data.reply_server import ServerWriter
from train.data.served import ServedTarget, served_layers, server_command
from train.data.turns import Turns
from train.step import Trainer


class TrainingInputs(Inputs):
    """Extends `Inputs` with what training needs: the taps, the corpus and the trainer."""

    @cached_property
    def taps(self) -> tuple[int, ...]:
        """Return the target layers that the draft reads. The recipe may refuse the target here."""
        return self.config.drafter.feature_layers(self.pretrained)

    @property
    def is_served(self) -> bool:
        """Return whether the target's layers are in a server, and not here."""
        return self.config.features.mode == "server"

    def _checked(self, pretrained: Pretrained) -> Pretrained:
        return Ends(**asdict(pretrained)) if self.is_served else super()._checked(pretrained)

    @cached_property
    def target(self) -> Target:
        if not self.is_served:
            return super().target
        runtime = Runtime.choose(**vars(self.config.runtime))
        return ServedTarget(self.pretrained, runtime, self.config, (*self.taps, *self.config.features.taps))

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        """Return the replies to held-out prompts. A server's are cached, so all checkpoints are ranked on the same."""
        if not self.is_served:
            return super().replies_to(prompts)
        writer = self._server_writer(self.config.eval.max_new_tokens, self.config.seed)
        path = Path(self.config.cache.dir).expanduser() / "held-out-v1" / f"{digest([writer.setting, prompts])}.json"
        if not path.exists():
            written = {document.prompt: document.reply for document, _ in writer.write(prompts, lambda: None)}
            write_json(path, {"replies": list(map(written.get, prompts))})
        pairs = zip(prompts, read_json(path)["replies"], strict=True)
        return [Document(prompt, tuple(reply)) for prompt, reply in pairs if reply]

    def _server_writer(self, length: int, seed: int) -> ServerWriter:
        config = self.config
        servers = getattr(self.target, "servers", None) if self.is_served else None
        settings = config.sampling, length, seed, config.data.max_bad_share, servers
        return ServerWriter(config.server, self.renderer, self.pretrained, *settings)

    def check(self) -> None:
        """Refuse a target, a recipe or an engine that cannot work together, before any weights load."""
        config = self.config
        settings = self.config.eval
        _ = self.taps
        self.engine_findings()
        if config.features.taps:
            checked_taps(config.features.taps, self.pretrained)
        if self.is_served:
            local = {"target.shards": config.target.shards > 1, "data=self": config.data.path == SELF}
            local |= {"eval.tree_nodes": bool(settings.tree_nodes), "eval.with_lookup": settings.with_lookup}
            local["drafter.init_layer"] = getattr(config.drafter, "init_layer", None) is not None
            local["drafter.model=null"] = config.drafter.origin(self.pretrained) is self.pretrained
            local["server.api=chat"] = config.server.api == "chat"
            unusable = ", ".join(key for key, is_set in local.items() if is_set)
            require(not unusable, f"features.mode=server sends ids to a server that has the layers. Change {unusable}.")
            layers = served_layers(self.pretrained, (*self.taps, *config.features.taps))
            command = server_command(self.pretrained, layers, config)
            log.info("The features come from a server that was started as: %s", command)

    def engine_findings(self) -> list[Finding]:
        """Refuse a draft that `serve.engine` cannot serve, and return where its figures would differ from ours."""
        config = self.config
        settings = self.config.eval
        if not config.serve.engine:
            return []
        ours = {"eval.tree_nodes": settings.tree_nodes, "eval.min_confidence": settings.min_confidence}
        ours["eval.block_verification"] = settings.block_verification and not config.sampling.greedy
        draft = planned_traits(config.drafter, self.pretrained)
        engine = engines()[config.serve.engine]
        texts = engine.check(draft, self.pretrained, max(settings.depths), config.sampling, ours, serve=config.serve)
        return [Finding("engine_differs", text) for text in texts]

    def findings(self, summary: dict[str, Any]) -> list[Finding]:
        return [*super().findings(summary), *self.engine_findings()]

    @property
    def shaped_for(self) -> str | None:
        """Return the engine whose abilities shape the draft."""
        return self.config.serve.engine

    @cached_property
    def prompts_key(self) -> str:
        """Hash all that reading the prompts depends on. Files count by their bytes, and hub data sets by name."""
        return self.key_of(local_files(self.config), self.earlier_drafts)

    def key_of(self, files: Iterable[Path], drafts: Iterable[str]) -> str:
        config = self.config
        limits = config.eval.limit, config.data.max_bad_share, self.renderer.max_tokens
        settings = first_settings_of(config), limits, self.renderer.key, self.pretrained.tokenizer_key
        return digest([*settings, [(str(path), file_digest(path)) for path in files], *map(fingerprint_of, drafts)])

    @property
    def earlier_drafts(self) -> list[str]:
        """Return the drafts whose training prompts the test must avoid: the one that it starts from, and the rivals."""
        start = self.config.drafter.init and self.resolved(self.config.drafter.init)
        return list(filter(None, [start, *named_rivals(self.config.eval, self.pretrained).values()]))

    def corpus_builder(self) -> CorpusBuilder:
        features = FeatureSource(self.training_target, self.taps, self.config.features.taps)
        return CorpusBuilder(features, self.config.features, Path(self.config.cache.dir).expanduser(), self.on_reply)

    def on_reply(self, document: Document, is_last: bool) -> None:
        """Take note of a reply that this rank has just written."""

    def corpus(self, conversations: Sequence[Conversation], held_out: Container[int] = ()) -> Corpus:
        """Get a reply for every turn from `replies.source`. Prompts whose hash is in `held_out` are left out."""
        shares = self.config.train.share_prefixes and self.config.drafter.takes_dialogues
        builder = self.corpus_builder()
        turns = Turns(self.renderer, held_out, shares)
        if self.config.replies.source == "logged":
            groups = (group.turns for group in turns.groups(conversations, logged=True))
            logged = logged_groups(groups, self.pretrained.context_length, self.config.replies.max_new_tokens)
            corpus = builder.from_documents(Spool(document for own in logged for document in turns.documents(own)))
        else:
            corpus = builder.from_writer(conversations, turns, self.writer, self.config.reply_tokens)
        sizes = [len(span) for document in corpus.documents for span in document.spans]
        log.info("Corpus: %d replies, %d supervised tokens.", len(sizes), sum(sizes))
        return corpus

    def logged_documents(self, turns: Iterable[Turn]) -> Iterator[Document]:
        return documents_from_logs(turns, self.pretrained.context_length, self.config.replies.max_new_tokens)

    @cached_property
    def writer(self) -> Writer:
        config = self.config
        settings = config.sampling, config.reply_tokens, config.reply_seed
        if config.replies.source == "server":
            return self._server_writer(*settings[1:])
        return ReplyWriter(self.training_target, *settings, config.replies.batch_size, staged=config.replies.staged)

    @needing_memory("while building the draft", "Lower drafter.layers or drafter.vocab_size, or raise target.shards.")
    def trainer(self, corpus: Corpus, train: TrainConfig | None = None, resumes: bool = False) -> Trainer:
        """Build the draft, its loss and its optimisers. `train` replaces the config's section of that name.

        With `resumes`, the caller must load a saved state into the trainer.
        """
        config = self.config
        recipe = self.config.drafter
        train = train or self.config.train
        if self.shaped_for and engines()[self.shaped_for].server:
            recipe = recipe.for_engine(self.shaped_for, self.pretrained, corpus)
        torch.manual_seed(config.seed)
        drafter = (recipe.for_resuming() if resumes else recipe).build(self.target, corpus)
        teacher = Teacher(self.training_target, drafter.vocabulary, config.sampling, train.greedy_temperature)
        states = StateLoss.for_corpus(train.state_weight, corpus) if train.state_weight else None
        loss = Loss(config.objective, teacher, recipe.depth, train.depth_decay, train.chunk, train.on_policy, states)
        lr = train.lr or recipe.default_lr
        deepening = recipe.deepening(max(config.eval.depths))
        return Trainer(drafter, loss, corpus, train, lr, config.seed, config.distributed.fsdp, deepening)
