"""Builds the command of each server that a job starts, and exports the files that it loads."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from conf.schema import ServeConfig
from distill import UserError, atomic, digest, log, require
from distill.drafters import LOOKUP, Traits, open_draft, saved_traits
from distill.engines import engines
from distill.engines.base import Deployment, Engine
from distill.engines.launcher import Launcher, Speculation, Workload
from distill.files import remove
from distill.formats.gguf_models import Model
from distill.formats.layouts import write_native
from distill.formats.merged import write_merged
from distill.run.origin import origin_of
from distill.targets import Pretrained


class Setting(NamedTuple):
    """Names a draft, or `lookup`, and how the engine is to speculate with it."""

    draft: str | None = None
    speculation: Speculation = Speculation()


PLAIN = Setting()


@dataclass
class Commands:
    """Turns settings into commands. Creating it checks the user's `serve` keys, and writes nothing."""

    serve: ServeConfig
    target: Pretrained
    folder: Path
    dtype: str = "auto"  # Of the GGUF files that are written here. `auto` lets the tuning choose the draft's.
    workload: Workload = field(init=False)

    def __post_init__(self) -> None:
        self.engine: Engine = engines()[str(self.serve.engine)]
        launcher: Any = self.engine.launcher
        self.launcher: Launcher = launcher
        self._exported: list[Path] = []
        self.flags = launcher.users_flags(self.serve.args)
        self.folder = self.folder.absolute()
        self.needs_gguf = "native" not in self.engine.formats
        self.dtypes = (self.dtype,) if self.needs_gguf and self.dtype != "auto" else self.launcher.dtypes
        if self.needs_gguf and not self.serve.model:
            from distill.formats.gguf_file import require_writable  # Only this format needs the gguf package.

            try:
                require_writable(self.target)
            except UserError as error:
                raise UserError(f"{error} Pass its file as serve.model.") from None

    @cached_property
    def program(self) -> list[str]:
        return self.launcher.find_program(self.serve.command)

    @property
    def _local(self) -> Path:
        return Path(self.serve.model or self.target.name).expanduser().absolute()

    @cached_property
    def key(self) -> str:
        """Find the engine and what it serves, and hash them. Files count by their size and time, which is quick."""
        if self.needs_gguf and self.serve.model:
            require(self._local.is_file(), f"serve.model is {self.serve.model}. {self.engine.name} needs a GGUF file.")
        program = Path(self.program[0])
        paths = [program, *(path for pattern in self.launcher.parts for path in sorted(program.parent.glob(pattern)))]
        paths += [self._local, *sorted(self._local.glob("*"))] if self.serve.model else []
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
        served = self.serve.model, self.target.fingerprint, self.dtype
        return digest([self.engine.name, self.program, self.flags, served, files, self.serve.concurrency])

    def prepare_for(self, drafts: Iterable[Traits], longest: int) -> None:
        """Size the servers for these drafts, and for texts of up to `longest` tokens."""
        serves_target = not (self.serve.model or self.target.base)
        devices = self.launcher.devices(self.serve.args)
        concurrency = max(self.serve.concurrency)
        self.workload = Workload(self.target, concurrency, longest, serves_target=serves_target, devices=devices)
        self.workload = self._workload_with(drafts)

    def _workload_with(self, drafts: Iterable[Traits]) -> Workload:
        drafts = (*self.workload.drafts, *drafts)
        own = (Deployment(draft, self.target, "", 1).short_context for draft in drafts)
        shortest = min(filter(None, own), default=None)
        return replace(self.workload, short_context=shortest, drafts=drafts)

    def traits(self, draft: str) -> Traits:
        return saved_traits(draft, self.target)

    def require_servable(self, draft: str, depth: int) -> None:
        host = self.engine.host(self.target, self.serve)
        refused = draft != LOOKUP and self.engine.limits(self.traits(draft), self.target, depth, host=host).refused
        require(not refused, f"{self.engine.name} cannot serve {'; nor '.join(refused or ())} ({draft}).")

    def of(self, setting: Setting) -> list[str]:
        """Return the command of a server with this setting, without its address."""
        draft, speculation = setting
        traits = None
        place = ""
        if draft and draft != LOOKUP:
            traits = self.traits(draft)
            place = self._draft(draft, speculation.dtype)
        workload = self._workload_with([traits] if traits else [])
        plain = self.launcher.command(self.program, self._model, workload, self.flags)
        return plain + (self.launcher.draft_flags(traits, place, speculation, self.folder) if draft else [])

    @staticmethod
    def place_of(draft: str) -> str:
        """Return the absolute path or the hub id of a draft's own files."""
        name = open_draft(draft)[0].name
        return str(local.absolute()) if (local := Path(name).expanduser()).is_dir() else name

    def remove_unused(self, commands: Iterable[str]) -> None:
        """Delete the drafts that this job has exported and none of these commands names. A card may name any other."""
        named = " ".join(commands)
        for path in (self.folder / "draft-untrained", *self._exported):
            if path.name not in named:
                remove(path)

    def export(self, draft: str, dtypes: Iterable[str | None]) -> list[str]:
        """Return the paths of the model and of the draft in each of these types, and write those that are missing."""
        return [self._model, *(self._draft(draft, dtype) for dtype in dtypes)]

    @cached_property
    def _model(self) -> str:
        """Return what the engine serves: `serve.model`, or the target, exported or merged if it has to be."""
        if self.serve.model or not (self.needs_gguf or self.target.base):
            return str(self._local) if self._local.exists() else self.serve.model or self.target.name
        path = self.folder / f"target-{self.target.fingerprint[:10]}{f'-{self.dtype}.gguf' * self.needs_gguf}"
        if not path.exists():
            log.info("Writing the target for %s to %s.", self.engine.name, path)
            with atomic(path, is_model=True) as scratch:
                if self.needs_gguf:
                    from distill.formats.gguf_file import write_target_gguf

                    write_target_gguf(scratch, self.target, self.dtype)
                else:
                    write_merged(scratch, self.target)
        return str(path)

    def _draft(self, name: str, dtype: str | None) -> str:
        """Return the path from which the engine loads a draft. One that we saved mostly needs no export."""
        pretrained = open_draft(name)[0]
        traits = self.traits(name)
        is_plain = origin_of(name) or traits.standalone
        if is_plain and not self.needs_gguf and not traits.is_misread(self.engine.name, pretrained, self.target):
            return self.place_of(name)
        path = self.folder / f"draft-{pretrained.fingerprint[:10]}{f'-{dtype}.gguf' * self.needs_gguf}"
        if not path.exists():
            self._exported.append(path)
            with atomic(path, is_model=True) as scratch:
                if self.needs_gguf:
                    from distill.formats.gguf_file import write_gguf

                    write_gguf(scratch, Model.of_draft(pretrained, self.traits(name), self.target), dtype or "auto")
                else:
                    scratch.mkdir()
                    write_native(scratch, pretrained, self.traits(name), self.target)
        return str(path)
