"""Asks the readers of vLLM and SGLang, and builds the commands that they are asked about."""

import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

from transformers import LlamaConfig

from distill.drafters import saved_traits, shipped_families
from distill.engines import engines
from distill.engines.launch import Launch, Workload
from tests import exports
from tests.engines import wheels
from tests.engines.process import QUIET


class Reader:
    """Asks one engine's reader, which keeps running since the engine takes long to import."""

    def __init__(self, engine, stack, folder):
        script = Path(__file__).with_name(f"{engine}_reader.py")
        self.log = folder / f"{engine}.log"
        process = subprocess.Popen(
            [wheels.python_with(engine), script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self.log.open("w")),
            env=os.environ | QUIET | {"VLLM_CACHE_ROOT": str(folder)},
            cwd=folder,
            text=True,
        )
        self.process = stack.enter_context(process)

    def ask(self, name, **arguments):
        print(json.dumps([name, arguments]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.log.read_text()[-4000:]
        answer = json.loads(line)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]


def card_command(engine, folder, target, **options):
    """Follow a card: make the export that it asks for, if any. Return its command, and the folder that is served."""
    instructions = exports.instructions(engine, folder, target, **options)
    command = shlex.split(instructions.text)
    if instructions.export:
        folder = exports.export(folder, target, "native")
    return [word.replace("export/native", str(folder)) for word in command], folder


def launch_command(engine, folder, target, speculation, users=()):
    draft = saved_traits(str(folder), target) if folder else None
    short = replace(
        shipped_families()["mtp"][1], config=LlamaConfig(max_position_embeddings=512)
    )  # Limits the context.
    launch = Launch(
        program=["python"],
        model=target.name,
        workload=Workload(target, 200, 64, drafts=(short, draft) if draft else (short,)),
        flags=users,
        is_timed=True,
        speculation=speculation if speculation.depth else None,
        draft=draft,
        place=str(folder),
        folder=Path(target.name).parent,
    )
    return [*engines()[engine].command(launch), "--host", "127.0.0.1", "--port", "8000"]
