"""Defines what an engine's command is built from, for a job's own servers and for a model card."""

import argparse
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distill import UserError, require
from distill.drafters.traits import Traits
from distill.formats import FLAT
from distill.targets import Pretrained
from distill.targets.lora import adapters_of

Flags = dict[tuple[str, ...], list[str]]  # The names of each flag, and the words that follow it.
EXPORT_FOLDER = "export"  # Where a card tells its reader to export to. Each format has a folder in it.


@dataclass(frozen=True)
class Speculation:
    """Holds the settings with which an engine speculates. Depth 0 is plain decoding."""

    depth: int = 0
    min_confidence: float = 0.0  # A chain ends before a token that the draft gives less than this.
    lookup: int = 0  # Prompt lookup proposes in the draft's place where this many tokens match.
    dtype: str | None = None  # Of the draft's matrices; None keeps them as they are stored.
    samples: bool = False  # The draft's tokens are drawn, and not its likeliest.
    verifies_blocks: bool = False
    schedule: tuple[tuple[int, int, int], ...] = ()  # The first and last size of a range of batches, and its depth.


@dataclass(frozen=True)
class Workload:
    """Describes what a server must hold. All servers of a measurement get the same, with a draft or without."""

    target: Pretrained
    concurrency: int = 1
    longest: int = 0  # The tokens of the longest prompt with its reply.
    serves_target: bool = True  # False if the model is another copy, to which the target's revision does not apply.
    drafts: tuple[Traits, ...] = ()  # Those that the servers take turns with.
    devices: int = 1  # Each layer's heads are split among them.

    @property
    def short_context(self) -> int | None:
        """Return the shortest context of the drafts, if it is shorter than the target's."""
        contexts = [getattr(draft.config, "max_position_embeddings", None) for draft in self.drafts]
        return min((each for each in contexts if each and each < self.target.context_length), default=None)

    @property
    def named_adapters(self) -> list[str]:
        """Return `name=place` for each adapter, as several engines take them."""
        return [f"{name}={adapter.place}" for name, adapter in adapters_of(self.target).items()]

    def hub_flags(self) -> Flags:
        """Return the flags for the target's code and version, which several engines spell alike."""
        flags: Flags = {}
        if self.target.trust_remote_code:
            flags["--trust-remote-code",] = []
        if self.target.revision and self.serves_target:
            flags["--revision",] = [self.target.revision]
        return flags


@dataclass(frozen=True)
class StatesExport:
    """Says which hidden states a server hands over, and in which folder it writes them."""

    layers: Sequence[int]
    folder: Path
    on_cpu: bool = False  # The server then needs launch/vllm_cpu_connector.py on its PYTHONPATH.


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Describes one server to start. `Engine.command` turns it into words."""

    program: Sequence[str]
    model: str  # The path or hub id of what is served.
    workload: Workload
    flags: Sequence[str] = ()  # Passed on as they are: `serve.args`, or a card's precision and revision.
    is_timed: bool = False  # A job measures it, so it needs the slots for the workload, and counters.
    feeds_training: bool = False  # It writes a job's replies, or with `states` hands over its features.
    states: StatesExport | None = None
    speculation: Speculation | None = None  # None is plain decoding.
    draft: Traits | None = None  # None with a `speculation` is prompt lookup alone.
    place: str = ""  # The path or hub id of the draft.
    folder: Path = Path()  # For files that the flags have to name.
    adapter_files: Sequence[str] = ()  # For an engine that needs the adapters exported.


@dataclass(frozen=True)
class Deployment:
    """Describes a draft and its target, for which a card says how to serve a chain of `depth` tokens."""

    draft: Traits
    target: Pretrained
    place: str  # The draft's absolute path or hub id.
    depth: int
    dtype: str = "bfloat16"
    format: str = FLAT
    folder: Path = Path()  # Where the draft's files are as the card is written.
    samples: bool = False  # The draft was measured with sampling.
    verifies_blocks: bool = False
    tuned: Speculation | None = None  # What the engine's tuning chose at this depth.

    @property
    def workload(self) -> Workload:
        return Workload(self.target, drafts=(self.draft,))

    @property
    def speculation(self) -> Speculation:
        return self.tuned or Speculation(self.depth, samples=self.samples, verifies_blocks=self.verifies_blocks)

    def model_flags(self) -> list[str]:
        """Return the flags for the precision and the target's version, which several engines spell alike."""
        flags = ["--dtype", self.dtype]
        if self.target.revision:
            flags += ["--revision", self.target.revision]
        if self.target.trust_remote_code:
            flags.append("--trust-remote-code")
        return flags


@dataclass(frozen=True)
class Instructions:
    """Holds the commands, or the code, with which a reader of a card serves the draft."""

    text: str
    language: str = "bash"
    export: str | None = None  # The format in which the draft has to be exported to `EXPORT_FOLDER` first.


def flag_words(flags: Flags, unless_in: Sequence[str] = ()) -> list[str]:
    """Spell out flags, and leave out those that the words `unless_in` hold under any of their names."""
    given = flag_names(unless_in)
    return [word for names, values in flags.items() if not given.intersection(names) for word in (names[0], *values)]


def flag_names(words: Sequence[str]) -> set[str]:
    return {re.split("[=.]", word)[0].replace("_", "-") for word in words if word.startswith("-")}


def split_words(value: Any, key: str) -> list[str]:
    """Split a setting that is either a list of words, or a text as a shell would read it."""
    require(not isinstance(value, dict), f"{key} must be a text or a list of words.")
    try:
        return list(map(str, value)) if isinstance(value, list) else shlex.split("" if value is None else str(value))
    except ValueError as error:
        raise UserError(f"{key} cannot be split into words: {error}.") from None


def find_program(command: Any, usual: str, key: str = "serve.command") -> list[str]:
    """Return the words of the command in `key`, or else the `usual` program on PATH."""
    is_path = isinstance(command, str) and Path(command).expanduser().is_file()
    first, *rest = [command] if is_path else split_words(command, key) or [usual]
    found = shutil.which(first) or shutil.which(Path(first).expanduser().absolute())
    require(found, f"{first} is not a program, or not on PATH. Install it, or set {key}.")
    return [str(Path(str(found)).absolute()), *rest]


def read_size(arguments: Any, flags: Sequence[str]) -> int:
    """Return the size that `serve.args` gives to a flag with these names, or else 1."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.set_defaults(size=1)
    if flags:
        underscored = (flag[:2] + flag[2:].replace("-", "_") for flag in flags)
        parser.add_argument(*{*flags, *underscored}, dest="size", type=int)
    try:
        known = parser.parse_known_args(split_words(arguments, "serve.args"))[0]
    except argparse.ArgumentError as error:
        raise UserError(f"In serve.args, {flags[0]} is wrong: {error.message}.") from None
    return max(1, known.size)


def is_python(program: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program[-1]).name))
