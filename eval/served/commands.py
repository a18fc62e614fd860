"""Builds the command of each server that a job starts, and exports the files that it loads."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from conf.schema import ServeConfig
from distill import UserError, atomic, digest, log, require
from distill.drafters import LOOKUP, Traits, open_draft, saved_traits
from distill.engines import engines
from distill.engines.base import Engine
from distill.engines.launch import Launch, Speculation, Workload, find_program
from distill.files import remove
from distill.formats import FLAT
from distill.formats.gguf_models import adapter_file
from distill.formats.layouts import write_flat
from distill.formats.merged import write_merged
from distill.run.origin import origin_of
from distill.targets import Pretrained
from distill.targets.lora import adapters_of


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
        self._exported: list[Path] = []
        self.flags = self.engine.passed_flags(self.serve.args)
        self.folder = self.folder.absolute()
        self.needs_gguf = FLAT not in self.engine.formats
        self.dtypes = (self.dtype,) if self.needs_gguf and self.dtype != "auto" else self.engine.dtypes
        if self.needs_gguf and not self.serve.model:
            from distill.formats.gguf_file import require_writable  # Only this format needs the gguf package.

            try:
                require_writable(self.target)
            except UserError as error:
                raise UserError(f"{error} Pass its file as serve.model.") from None

    @cached_property
    def program(self) -> list[str]:
        """Return the words of `serve.command`, or else the engine's program on PATH."""
        return find_program(self.serve.command, self.engine.program)

    @property
    def _local(self) -> Path:
        return Path(self.serve.model or self.target.name).expanduser().absolute()

    @cached_property
    def key(self) -> str:
        """Find the engine and what it serves, and hash them. Files count by their size and time, which is quick."""
        if self.needs_gguf and self.serve.model:
            require(self._local.is_file(), f"serve.model is {self.serve.model}. {self.engine.name} needs a GGUF file.")
        program = Path(self.program[0])
        paths = [program, *(path for pattern in self.engine.parts for path in sorted(program.parent.glob(pattern)))]
        paths += [self._local, *sorted(self._local.glob("*"))] if self.serve.model else []
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
        adapters = [adapter.fingerprint for adapter in adapters_of(self.target).values()]
        served = self.serve.model, self.target.fingerprint, self.dtype, *adapters
        return digest([self.engine.name, self.program, self.flags, served, files, self.serve.concurrency])

    def size_servers(self, drafts: Iterable[Traits], longest: int) -> None:
        """Size the servers for these drafts, and for texts of up to `longest` tokens."""
        self.workload = Workload(
            self.target,
            concurrency=max(self.serve.concurrency),
            longest=longest,
            serves_target=not (self.serve.model or self.target.base),
            drafts=tuple(drafts),
            devices=self.engine.devices(self.serve.args),
        )

    def traits(self, draft: str) -> Traits:
        return saved_traits(draft, self.target)

    def require_servable(self, draft: str, depth: int) -> None:
        if draft == LOOKUP:
            return
        host = self.engine.host(self.target, self.serve)
        refused = self.engine.limits(self.traits(draft), self.target, depth, host=host).refused
        require(not refused, f"{self.engine.name} cannot serve {'; nor '.join(refused)} ({draft}).")

    def command(self, setting: Setting) -> list[str]:
        """Return the command of a server with this setting, without its address."""
        launch = Launch(
            program=self.program,
            model=self._model,
            workload=self.workload,
            flags=self.flags,
            is_timed=True,
            speculation=setting.speculation if setting.draft else None,
            folder=self.folder,
            adapter_files=self._adapter_files,
        )
        if setting.draft and setting.draft != LOOKUP:
            traits = self.traits(setting.draft)
            workload = replace(self.workload, drafts=(*self.workload.drafts, traits))
            place = self._export_draft(setting.draft, setting.speculation.dtype)
            launch = replace(launch, workload=workload, draft=traits, place=place)
        return self.engine.command(launch)

    @staticmethod
    def place_of(draft: str) -> str:
        """Return the absolute path or the hub id of a draft's own files."""
        name = open_draft(draft)[0].name
        local = Path(name).expanduser()
        return str(local.absolute()) if local.is_dir() else name

    def remove_unused(self, commands: Iterable[str]) -> None:
        """Delete the drafts that this job has exported and none of these commands names. A card may name any other."""
        named = " ".join(commands)
        for path in (self.folder / "draft-untrained", *self._exported):
            if path.name not in named:
                remove(path)

    def export(self, draft: str, dtypes: Iterable[str | None]) -> list[str]:
        """Return the paths of the model and of the draft in each of these types, and write those that are missing."""
        return [self._model, *(self._export_draft(draft, dtype) for dtype in dtypes)]

    @cached_property
    def _model(self) -> str:
        """Return what the engine serves: `serve.model`, or the target, exported or merged if it has to be."""
        if self.serve.model or not (self.needs_gguf or self.target.base):
            return str(self._local) if self._local.exists() else self.serve.model or self.target.name
        path = self._export_path("target", self.target, self.dtype)
        if not path.exists():
            log.info("Writing the target for %s to %s.", self.engine.name, path)
            with atomic(path, is_model=True) as scratch:
                if self.needs_gguf:
                    from distill.formats.gguf_file import write_target_gguf

                    write_target_gguf(scratch, self.target, self.dtype)
                else:
                    write_merged(scratch, self.target)
        return str(path)

    @cached_property
    def _adapter_files(self) -> list[str]:
        """Export the adapters for an engine that cannot load them as they are, and return their files."""
        paths = []
        for name, adapter in adapters_of(self.target).items() if self.needs_gguf else ():
            from distill.formats.gguf_file import write_adapter_gguf

            paths.append(self.folder / f"lora-{adapter.fingerprint[:10]}" / adapter_file(name).name)
            if not paths[-1].exists():
                with atomic(paths[-1], is_model=True) as scratch:
                    write_adapter_gguf(scratch, adapter, self.target)
        return list(map(str, paths))

    def _export_draft(self, name: str, dtype: str | None) -> str:
        """Return the path from which the engine loads a draft. One that we saved mostly needs no export."""
        pretrained = open_draft(name)[0]
        traits = self.traits(name)
        is_plain = origin_of(name) or traits.standalone
        if is_plain and not self.needs_gguf and not self.engine.misreads(traits, pretrained, self.target):
            return self.place_of(name)
        path = self._export_path("draft", pretrained, dtype)
        if not path.exists():
            self._exported.append(path)
            with atomic(path, is_model=True) as scratch:
                if self.needs_gguf:
                    from distill.formats.gguf_file import write_draft_gguf

                    write_draft_gguf(scratch, pretrained, traits, target=self.target, dtype=dtype or "auto")
                else:
                    scratch.mkdir()
                    write_flat(scratch, pretrained, traits, target=self.target)
        return str(path)

    def _export_path(self, role: str, pretrained: Pretrained, dtype: str | None) -> Path:
        name = f"{role}-{pretrained.fingerprint[:10]}"
        return self.folder / (f"{name}-{dtype}.gguf" if self.needs_gguf else name)
