"""Stands in for the engine of serve.launch within the test's own process, with no socket and no clock."""

import json
import re
import shlex
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil

from distill.engines.client import Client
from distill.engines.process import EngineFailed
from distill.engines.server import Server
from distill.engines.waves import Counters
from eval.served import bench
from tests import stand_in, tiny

SMALL = ["select.limit=2", "eval.limit=2", "eval.lookup=false", "serve.concurrency=[1]"]


def launch_keys(name="llama.cpp", flags=""):
    """Return the overrides of a small job that launches tests/stand_in.py as this engine."""
    program = shlex.join([sys.executable, "-S", stand_in.__file__])
    named = [f"serve.engine={name}", f"serve.command={program}", f"serve.args=--record record.jsonl {flags}"]
    return ["serve.launch=true", *named, *SMALL]


def launched():
    return tiny.read("record.jsonl") if Path("record.jsonl").exists() else []


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def still_running():
    """Return the stand-ins and their workers that have not ended, after giving them time to."""
    deadline = time.monotonic() + 15
    pids = [pid for start in launched() for pid in start["pids"]]
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_alive, pids))


class SimulatedEngine:
    """A pass costs 1 for all the requests in it, and `row` for each token."""

    def __init__(self, monkeypatch):
        self.row = 0.05
        self.starts = []  # The command of each server.
        self.paths = []  # Of each request.
        self.server = None
        engine = self

        class DirectClient(Client):
            def text(self, path, body=None):
                engine.paths.append(path.partition("?")[0])
                answer = engine.server.get(path) if body is None else engine.server.post(path, body)
                return answer if isinstance(answer, str) else json.dumps(answer)

            def json(self, path, body=None):
                return json.loads(self.text(path, body))

        class PricedServer(Server):
            def serve(self, prompts, concurrency=1):
                return engine.price(super().serve(prompts, concurrency), concurrency)

        monkeypatch.setattr(bench, "running", self.running)
        monkeypatch.setattr(bench, "Client", DirectClient)
        monkeypatch.setattr(bench, "Server", PricedServer)
        monkeypatch.setattr(bench, "QUICK_START", 0.0)  # As for a real engine, so that nothing is timed thrice.

    @contextmanager
    def running(self, command, log, minutes):
        self.starts.append(list(command))
        self.server = stand_in.StandIn(command)
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(" ".join(command))  # Engines log their flags.
        if self.server.refusal():
            raise EngineFailed(self.server.refusal())
        yield SimpleNamespace(url="http://127.0.0.1:1")
        self.server = None

    def price(self, wave, concurrency):
        is_scheduled = re.search('per_batch_size"|adaptive', " ".join(self.server.words))
        if is_scheduled and concurrency > 1:  # The tests' schedules draft only for one request at a time.
            wave = replace(wave, counters=Counters())
        passes = len(wave.prompts) + wave.rounds
        return replace(wave, seconds=passes / concurrency + self.row * (passes + wave.counters.proposed))
