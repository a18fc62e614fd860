"""Defines an engine: the drafts that it can serve, the exports that it loads, and the command that starts it."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from distill import Sampling, log, require
from distill.drafters import Rules, Traits, shipped_families
from distill.engines.launcher import Launcher, Speculation
from distill.engines.server import Server
from distill.formats.merged import MERGED
from distill.targets import Pretrained
from distill.targets.support import why_general

# Types of target whose layers every engine lets a draft read, and common ones where none does.
OPEN_TARGETS = (
    *("llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss", "gemma4_text"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
)
CLOSED_TARGETS = ("gemma2", "olmo2", "gpt2")


@dataclass(frozen=True)
class Limits:
    refused: list[str]  # Each completes "The engine cannot serve ...".
    ignored: list[str]  # Each completes "The engine ignores ...".


@dataclass(frozen=True)
class Deployment:
    """Describes a draft and its target, to be served with a chain of `depth` tokens."""

    draft: Traits
    target: Pretrained
    place: str  # The draft's absolute path or hub id.
    depth: int
    dtype: str = "bfloat16"
    format: str = "native"
    folder: Path = Path()  # Where the draft's files are now.
    samples: bool = False  # The draft was measured with sampling.
    verifies_blocks: bool = False
    tuned: Speculation | None = None  # What the engine's tuning chose at this depth.

    @property
    def short_context(self) -> int | None:
        """Return the draft's context length, if it is shorter than the target's."""
        context: int | None = getattr(self.draft.config, "max_position_embeddings", None)
        return context if context and context < self.target.context_length else None

    @property
    def speculation(self) -> Speculation:
        return self.tuned or Speculation(self.depth, samples=self.samples, verifies_blocks=self.verifies_blocks)

    def export_command(self, form: str) -> list[str]:
        """Return the command that exports this draft and its target to export/<form>."""
        model = self.target
        names = [f"draft={hydra_text(self.place)}", f"target.model={hydra_text(model.name)}"]
        names += [f"target.revision={hydra_text(model.revision)}"] if model.revision else []
        names += ["target.trust_remote_code=true"] * model.trust_remote_code
        return ["draftsmith", "export", *names, f"format={form}", "run.dir=export"]

    def merged(self) -> tuple[str, "Deployment"]:
        """If the target is an adapter, return any line that merges it, and the deployment of the merged model."""
        if not self.target.base:
            return "", self
        is_there = (self.folder / MERGED).is_dir() and Path(self.place).is_absolute()
        model = Path(self.place if is_there else "export/native", MERGED)
        line = "" if is_there else shlex.join(self.export_command("native")) + "\n"
        return line, replace(self, target=replace(self.target, name=str(model), revision=None))

    def model_flags(self) -> list[str]:
        """Return the flags for the precision and the target's version, which several engines spell alike."""
        revision = ["--revision", self.target.revision] if self.target.revision else []
        return ["--dtype", self.dtype, *revision, *["--trust-remote-code"] * self.target.trust_remote_code]


def hydra_text(text: str) -> str:
    """Quote a text, if need be, so that Hydra reads it as it is."""
    return text if re.fullmatch(r"[\w./-]+", text) else "'" + text.replace("'", "\\'").replace("${", "\\${") + "'"


class Engine(ABC):
    """Describes a serving engine. docs/serving.md lists the versions that these rules were checked against."""

    name: ClassVar[str]  # As in serve.engine.
    title: ClassVar[str]  # As on a model card.
    position: ClassVar[int] = 100  # Among the engines on a card.
    formats: ClassVar[tuple[str, ...]] = ("native",)  # The export formats that it loads.
    server: ClassVar[type[Server] | None] = None  # None for a library.
    launcher: ClassVar[Launcher | None] = None  # None if serve.launch cannot start it.
    grows_trees: ClassVar[bool] = False

    @abstractmethod
    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        """Return the language and the text of the commands that serve a draft."""

    def method(self, draft: Traits) -> str | None:
        """Return this engine's name for the draft's family, or None if it does not serve that family."""
        return draft.methods.get(self.name)

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Return the model types whose layers the draft is known to get, and known not to; None if it gets all."""
        return None

    def ignored(self, draft: Traits, target: Pretrained) -> Rules:
        """List what this engine ignores in a draft of any family."""
        return {}

    def verifies_blocks(self, draft: Traits) -> bool:
        """Return whether this engine has block verification for the draft's family."""
        return False

    def samples_drafts(self, draft: Traits) -> bool:
        """Return whether this engine can draw the draft's tokens from its distribution, as our loop does."""
        return False

    def needed_version(self, draft: Traits) -> str:
        """Say which version of the engine serves this draft, if that is known."""
        return ""

    def notes(self, deployment: Deployment) -> Iterator[str]:
        """Yield what a reader of the commands should know."""
        yield from filter(None, [self.needed_version(deployment.draft)])

    def warnings(self, draft: Traits, target: Pretrained) -> Iterator[str]:
        """Yield what a user should know before training a draft for this engine."""
        if draft.layout and (known := self.tapped_targets(draft)) and target.config.model_type not in known[0]:
            kind = target.config.model_type
            yield f"{self.name} may give a draft no access to the layers of a {kind}. Try it after one step."

    def families(self) -> list[Traits]:
        """List the shipped families that this engine serves and that any target can have, standalone ones first."""
        served = [traits for _, traits in shipped_families().values() if self.method(traits) and not traits.native]
        return sorted(served, key=lambda traits: not traits.standalone)

    def limits(self, draft: Traits, target: Pretrained, depth: int) -> Limits:
        """Work out what stops this engine from serving a draft, and what it would ignore."""
        kind = target.config.model_type
        if not self.method(draft):
            return Limits([f"the {draft.family} family; use {' or '.join(t.family for t in self.families())}"], [])
        if draft.layout and kind in (self.tapped_targets(draft) or ((), ()))[1]:
            usable = (t for t in self.families() if not t.standalone and kind in (self.tapped_targets(t) or [()])[0])
            other = next(usable, None if why_general(target.config) else self.families()[0])
            fix = f"use drafter={other.family}" if other else "use the target's native head, if it has one"
            return Limits([f"{draft.family}, which reads the layers of a {kind} target; {fix}"], [])
        ignored = {**draft.ignored(self.name, target, depth), **self.ignored(draft, target)}
        refused = draft.refused(self.name, target)
        return Limits(*([phrase for phrase, holds in rules.items() if holds] for rules in (refused, ignored)))

    def check(self, draft: Traits, target: Pretrained, depth: int, sampling: Sampling, decoding: Rules) -> None:
        """Refuse a planned draft that this engine cannot serve, and warn where its figures would differ from ours.

        `decoding` holds the config keys that only our own loop honours, with their values.
        """
        draft = draft.after_training(target)
        found = self.limits(draft, target, depth)
        require(not found.refused, f"serve.engine is {self.name}, which cannot serve {'; nor '.join(found.refused)}.")
        for warning in self.warnings(draft, target):
            log.warning("Warning: %s", warning)
        decoding = {**decoding, "eval.block_verification": False} if self.verifies_blocks(draft) else decoding
        own_trees = self.grows_trees and not draft.parallel
        for text in (*found.ignored, *(key for key, used in decoding.items() if used)):
            text += ", and grows trees by its own rule" * (own_trees and text.endswith("tree_nodes"))
            log.warning("Warning: %s ignores %s. Its accept length will differ from the report's.", self.name, text)
        if self.server and not sampling.greedy and not self.samples_drafts(draft):
            effect = "which changes the accept length. Check with eval.engine."
            log.warning("Warning: %s may draft greedily when it samples, %s", self.name, effect)
