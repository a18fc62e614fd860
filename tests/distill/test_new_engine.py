"""An engine is one file: with it in the engines' folder, the config, the card and serve.launch all know the engine."""

import shlex
import sys
from pathlib import Path

import pytest

import distill.engines
from conf.compose import compose_config
from conf.schema import ServerConfig
from distill import UserError
from distill.drafters import Traits, saved_traits, shipped_families
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines import engines
from distill.engines.launch import Speculation
from distill.engines.waves import Counters
from eval.report.card import Card, write_card
from eval.served.bench import EngineBench, Load
from eval.served.commands import PLAIN, Commands, Setting
from tests import exports, served, tiny

ENGINE = """
from distill.engines.base import Engine
from distill.engines.rules import Family
from distill.engines.waves import Counters, fetch_metrics, read_count


def refuse_window(draft, target):
    if getattr(draft.config, "sliding_window", None):
        yield "a window"


class Rocket(Engine):
    name = "rocket"
    title = "Rocket"
    families = {"eagle3": Family("eagle", refuses=(refuse_window,)), "lm": Family("small")}
    program = "rocket-server"
    own_flags = ("--guess",)
    owner = "rocket"

    def draft_flags(self, launch, speculation):
        return ["--guess", self.method(launch.draft), "--draft", launch.place, "--depth", str(speculation.depth)]

    def timing_flags(self, workload):
        return {("--slots",): [str(workload.concurrency)]}

    def generate(self, client, request):
        reply = client.json("/write", {"ids": request.prompt, "limit": request.max_new_tokens})
        return reply["ids"], Counters(proposed=read_count(reply, "guessed"), accepted=read_count(reply, "kept"))

    def totals(self, client):
        return fetch_metrics(client, "rocket")

    def counters(self, client, before, replies, tokens):
        return replies._replace(steps=self.totals(client)["rounds"] - before["rounds"])


ENGINE = Rocket()
"""
# The engine's own program. A reply takes two rounds, each of which keeps one token.
PROGRAM = """
import argparse, json
from http.server import BaseHTTPRequestHandler, HTTPServer

parser = argparse.ArgumentParser()
for name in ("model", "slots", "guess", "draft", "depth", "host", "port"):
    parser.add_argument("--" + name)
flags = parser.parse_args()
rounds = 0

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(f"rocket:rounds_total {rounds}" if self.path == "/metrics" else "{}")

    def do_POST(self):
        global rounds
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rounds += 2
        self.answer(json.dumps({"ids": [5] * request["limit"], "guessed": 2 * int(flags.depth or 0), "kept": 2}))

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

HTTPServer((flags.host, int(flags.port)), Handler).serve_forever()
"""


@pytest.fixture
def rocket(tmp_path, monkeypatch):
    """Adds the file, and returns the keys with which a job starts that engine."""
    (tmp_path / "engines").mkdir()
    (tmp_path / "engines/rocket.py").write_text(ENGINE)
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setattr(distill.engines, "__path__", [*distill.engines.__path__, str(tmp_path / "engines")])
    engines.cache_clear()
    program = shlex.join([sys.executable, "-S", str(tmp_path / "program.py")])
    yield ["serve.engine=Rocket", "serve.launch=true", f"serve.command={program}", "serve.concurrency=[2]"]
    engines.cache_clear()
    sys.modules.pop("distill.engines.rocket", None)


def test_without_the_file_the_config_refuses_its_name():
    with pytest.raises(UserError, match=r"serve\.engine"):
        compose_config(["serve.engine=rocket"])


def test_the_card_prints_its_command_and_its_refusals(rocket, target, tmp_path):
    def section(draft):
        write_card(tmp_path, Card(draft=draft, target=target.pretrained, report={}, depth=3, place="/draft"))
        return (tmp_path / "README.md").read_text().partition("### Rocket")[2]

    for method, draft in {
        "eagle": Eagle3Recipe().traits(target.pretrained),
        "small": shipped_families()["lm"][1],
    }.items():
        section(draft)
        flags = ["--guess", method, "--draft", "/draft", "--depth", "3"]
        assert served.from_card(tmp_path, "Rocket") == ["rocket-server", "--model", target.pretrained.name, *flags]
    assert "It cannot serve a window." in section(Eagle3Recipe(window=12).traits(target.pretrained))
    assert "It cannot serve the other family; use lm or eagle3." in section(Traits("other"))


def test_serve_launch_starts_it_and_reads_its_counters(rocket, target, tmp_path):
    draft = str(exports.save(tmp_path / "draft", target, Eagle3Recipe()))
    serve = compose_config(rocket).serve
    assert serve.engine == "rocket"
    commands = Commands(serve, target.pretrained, tmp_path / "run")
    commands.require_servable(draft, 3)
    commands.size_servers([saved_traits(draft, target.pretrained)], 32)
    assert commands.command(PLAIN)[3:] == ["--model", target.pretrained.name, "--slots", "2"]
    setting = Setting(draft, Speculation(3))
    *start, place, _, depth = commands.command(setting)
    assert start == [*commands.command(PLAIN), "--guess", "eagle", "--draft"]
    assert (Path(place, "model.safetensors").is_file(), depth) == (True, "3")

    with EngineBench(commands, sampling=tiny.GREEDY, seed=0, client=ServerConfig(), hardware="cpu") as bench:
        (wave,) = bench.serve(setting, [Load(tiny.prompts(3), 2, 5)], "test")
    assert wave.outputs == [[5] * 5] * 3
    assert wave.counters == Counters(steps=6, proposed=18, accepted=6)


def test_the_user_may_not_pass_its_own_flags(rocket, target, tmp_path):
    with pytest.raises(UserError, match="Remove --guess from"):
        Commands(compose_config([*rocket, "serve.args=--guess small"]).serve, target.pretrained, tmp_path)
