"""Defines an engine: the drafts that it can serve, the exports that it loads, and the command that starts it."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from distill import Sampling, require
from distill.drafters import Rules, Traits, shipped_families
from distill.engines.launcher import Host, Launcher, Speculation
from distill.engines.server import Server
from distill.formats.merged import MERGED
from distill.targets import Pretrained
from distill.targets.pretrained import attention_sizes, layer_configs
from distill.targets.support import why_general

# Types of target whose layers every engine lets a draft read, and common ones where none does.
OPEN_TARGETS = (
    *("llama", "mistral", "qwen3", "qwen3_moe", "gpt_oss", "gemma4_text"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)
CLOSED_TARGETS = ("gemma2", "olmo2", "gpt2")
_EXPORTED = "export/native"


class ServeSettings(Protocol):
    """Lists the keys of the `serve` section that decide which drafts fit the server."""

    model: str | None
    args: Any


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

    def for_engine(self, engine: str) -> tuple[str, "Deployment"]:
        """Return any line that must export the files first, and the deployment of the files that are then served.

        An adapter has to be merged, and a draft that the engine would misread has to be written anew.
        """
        is_misread = self._is_misread_by(engine)
        has_merged = (self.folder / MERGED).is_dir() and Path(self.place).is_absolute()
        needs_export = is_misread or (self.target.base and not has_merged)
        served = replace(self, place=_EXPORTED) if is_misread else self
        if self.target.base:
            model = Path(_EXPORTED if needs_export else self.place, MERGED)
            served = replace(served, target=replace(self.target, name=str(model), revision=None))
        return shlex.join(self.export_command("native")) + "\n" if needs_export else "", served

    def _is_misread_by(self, engine: str) -> bool:
        folders = (folder for folder in (self.folder, Path(self.place)) if (folder / "config.json").is_file())
        folder = next(folders, None)
        return folder is not None and self.draft.is_misread(engine, Pretrained(str(folder)), self.target)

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
        kind = target.whole_config.model_type
        if draft.layout and (known := self.tapped_targets(draft)) and kind not in known[0]:
            yield f"{self.name} may give a draft no access to the layers of a {kind}. Try it after one step."

    def families(self) -> list[Traits]:
        """List the shipped families that this engine serves and that any target can have, standalone ones first."""
        served = [traits for _, traits in shipped_families().values() if self.method(traits) and not traits.native]
        return sorted(served, key=lambda traits: not traits.standalone)

    def host(self, target: Pretrained, serve: ServeSettings) -> Host:
        """Describe the server that the `serve` keys start."""
        is_copy = serve.model and "native" in self.formats
        model = replace(target, name=str(serve.model), revision=None) if is_copy else target
        return Host(model, self.launcher.devices(serve.args) if self.launcher else 1)

    def limits(self, draft: Traits, target: Pretrained, depth: int, host: Host | None = None) -> Limits:
        """Work out what stops this engine from serving a draft, and what it would ignore."""
        host = host or Host(target)
        kind = target.whole_config.model_type
        if not self.method(draft):
            return Limits([f"the {draft.family} family; use {' or '.join(t.family for t in self.families())}"], [])
        if draft.layout and self._hides_layers(draft, target):
            usable = (t for t in self.families() if not t.standalone and kind in (self.tapped_targets(t) or [()])[0])
            other = next(usable, None if why_general(target.config) else self.families()[0])
            fix = f"use drafter={other.family}" if other else "use the target's native head, if it has one"
            return Limits([f"{draft.family}, which reads the layers of a {kind} target; {fix}"], [])
        ignored = {**draft.ignored(self.name, target, depth), **self.ignored(draft, target)}
        # A native head is built like the layers of the very model that is served.
        refused = {**draft.refused(self.name, host.model if draft.native else target), **_unsplit(draft, target, host)}
        return Limits(*([phrase for phrase, holds in rules.items() if holds] for rules in (refused, ignored)))

    def _hides_layers(self, draft: Traits, target: Pretrained) -> bool:
        """Return whether the engine is known to give the draft no taps.

        The engine's class for the whole model decides, so a vision-language model can hide an open text model.
        """
        opened, closed = self.tapped_targets(draft) or ((), ())
        kind = target.whole_config.model_type
        return kind in closed or (kind not in opened and target.config.model_type in closed)

    def check(
        self,
        draft: Traits,
        target: Pretrained,
        depth: int,
        sampling: Sampling,
        decoding: Rules,
        serve: ServeSettings | None = None,
    ) -> list[str]:
        """Refuse a planned draft that this engine cannot serve. Return the warnings about it.

        `decoding` holds the config keys that only our own loop honours, with their values.
        """
        draft = draft.after_training(target)
        found = self.limits(draft, target, depth, host=self.host(target, serve) if serve else None)
        require(not found.refused, f"serve.engine is {self.name}, which cannot serve {'; nor '.join(found.refused)}.")
        warnings = list(self.warnings(draft, target))
        decoding = {**decoding, "eval.block_verification": False} if self.verifies_blocks(draft) else decoding
        for text in (*found.ignored, *(key for key, used in decoding.items() if used)):
            if self.grows_trees and not draft.parallel and text.endswith("tree_nodes"):
                text += ", and grows trees by its own rule"
            warnings.append(f"{self.name} ignores {text}. Its accept length will differ from the report's.")
        if self.server and not sampling.greedy and not self.samples_drafts(draft):
            effect = "which changes the accept length. Check with eval.engine."
            warnings.append(f"{self.name} may draft greedily when it samples, {effect}")
        return warnings


def _unsplit(draft: Traits, target: Pretrained, host: Host) -> Rules:
    """Refuse a draft whose heads cannot be split among the server's devices. No engine keeps a draft on one of them."""
    if host.devices == 1:
        return {}
    heads, kv_heads, _ = attention_sizes(layer_configs(draft.config or target.config)[0])
    are_keys_split = kv_heads % host.devices == 0 or host.devices % kv_heads == 0
    fault = f"a draft with {heads} heads and {kv_heads} key-value heads on {host.devices} devices"
    fix = "choose a draft whose heads they divide, or a tensor parallel size in serve.args that does"
    return {f"{fault}; {fix}": heads % host.devices or not are_keys_split}
