"""Defines how an engine is started: its command, and the settings of speculation that it offers."""

import argparse
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from distill import UserError, require
from distill.drafters import Traits
from distill.targets import Pretrained

Flags = dict[tuple[str, ...], list[str]]  # The names of each flag, and the words that follow it.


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
class Host:
    """Describes the server that a draft is to join."""

    model: Pretrained  # The target, or the copy of it that is served.
    devices: int = 1  # Each layer's heads are split among them.


@dataclass(frozen=True)
class Workload:
    """Describes what every server of a measurement must hold, with a draft or without."""

    target: Pretrained
    concurrency: int
    longest: int  # The tokens of the longest prompt with its reply.
    short_context: int | None = None  # A draft's context, if it is shorter than the target's.
    serves_target: bool = True  # False if the model is another copy, to which the target's revision does not apply.
    drafts: tuple[Traits, ...] = ()  # Those that the servers take turns with.
    devices: int = 1  # Each layer's heads are split among them.

    def hub_flags(self) -> Flags:
        flags: Flags = {("--trust-remote-code",): []} if self.target.trust_remote_code else {}
        return flags | (
            {("--revision",): [self.target.revision]} if self.target.revision and self.serves_target else {}
        )


class Launcher(ABC):
    """Writes the commands with which `serve.launch` starts one engine."""

    program: ClassVar[str]  # Its name on PATH.
    parts: ClassVar[tuple[str, ...]] = ()  # Globs, from the program's folder, of other files that an upgrade changes.
    model_flag: ClassVar[str]
    own_flags: ClassVar[tuple[str, ...]]  # Flags that the user may not pass, since the measurement depends on them.
    devices_flags: ClassVar[tuple[str, ...]] = ()  # The names of its flag for tensor parallelism.
    dtypes: ClassVar[tuple[str | None, ...]] = (None,)  # For a draft, the most promising first.
    cuts_chains: ClassVar[bool] = False
    adds_lookup: ClassVar[bool] = False  # It can try prompt lookup before a draft.

    @abstractmethod
    def usual_flags(self, workload: Workload) -> Flags:
        """Return the flags that every server gets, unless the user passes them."""

    @abstractmethod
    def draft_flags(self, draft: Traits | None, place: str, speculation: Speculation, folder: Path) -> list[str]:
        """Return the flags for the draft at `place`, or with None for lookup alone. Other files go to `folder`."""

    @abstractmethod
    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        """List the changes to a `Speculation` that may raise the accept length when sampling."""

    def schedules(self, draft: Traits) -> bool:
        """Return whether one server can choose this draft's depth by the batch size."""
        return False

    def serving(self, program: list[str], model: str) -> list[str]:
        """Return the start of the command that serves `model`."""
        return [*program, self.model_flag, model]

    def find_program(self, command: Any) -> list[str]:
        """Return the words of `serve.command`, or else the program on PATH."""
        is_path = isinstance(command, str) and Path(command).expanduser().is_file()
        first, *rest = [command] if is_path else words_of(command, "serve.command") or [self.program]
        found = shutil.which(first) or shutil.which(Path(first).expanduser().absolute())
        require(found, f"{first} is not a program, or not on PATH. Install the engine, or set serve.command.")
        return [str(Path(str(found)).absolute()), *rest]

    def users_flags(self, arguments: Any) -> list[str]:
        """Return the words of `serve.args`. Refuse flags that the measurement sets."""
        words = words_of(arguments, "serve.args")
        taken = ", ".join(sorted(_names(words) & {*self.own_flags, "--host", "--port"}))
        fix = "The job chooses the address and the speculation, reads the counters, and serves serve.model."
        require(not taken, f"Remove {taken} from serve.args. {fix}")
        return words

    def devices(self, arguments: Any) -> int:
        """Return among how many devices `serve.args` splits each layer's heads."""
        return size_in(arguments, self.devices_flags)

    def command(self, program: list[str], model: str, workload: Workload, users: Sequence[str]) -> list[str]:
        """Return the command of the server with no draft."""
        usual = self.usual_flags(workload).items()
        added = [word for names, words in usual if not _names(users) & set(names) for word in (names[0], *words)]
        return [*self.serving(program, model), *added, *users]


def words_of(value: Any, key: str) -> list[str]:
    """Split a setting that is either a list of words, or a text as a shell would read it."""
    require(not isinstance(value, dict), f"{key} must be a text or a list of words.")
    try:
        return list(map(str, value)) if isinstance(value, list) else shlex.split("" if value is None else str(value))
    except ValueError as error:
        raise UserError(f"{key} cannot be split into words: {error}.") from None


def size_in(arguments: Any, flags: Sequence[str]) -> int:
    """Return the size that `serve.args` gives to a flag with these names, or else 1."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    if flags:
        underscored = (flag[:2] + flag[2:].replace("-", "_") for flag in flags)
        parser.add_argument(*{*flags, *underscored}, dest="size", type=int)
    try:
        known = parser.parse_known_args(words_of(arguments, "serve.args"))[0]
    except argparse.ArgumentError as error:
        raise UserError(f"In serve.args, {flags[0]} is wrong: {error.message}.") from None
    return max(1, vars(known).get("size") or 1)


def is_python(program: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program[-1]).name))


def _names(words: Sequence[str]) -> set[str]:
    return {re.split("[=.]", word)[0].replace("_", "-") for word in words if word.startswith("-")}
