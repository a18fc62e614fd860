"""Trains a draft under a JSON schema and one on free replies, and counts both under the schema, also in llama.cpp.

The workload is model-written: support tickets from a few templates, each to be turned into a record.
"""

import random
from pathlib import Path

from bench.common import show
from bench.traffic.jobs import DEPTH, Jobs, Row, count_rounds
from conf.schema import ServeConfig
from distill import Document
from distill.engines.client import Client
from distill.engines.launch import Speculation
from distill.engines.process import running
from distill.engines.server import Server
from distill.engines.waves import Wave
from eval.inputs import Inputs
from eval.served.commands import Commands, Setting
from eval.stats import paired_ratio, pooled_accept_length

_TEXT = {"type": "string", "maxLength": 80}
_FIELDS = {
    "order": {"type": "integer"},
    "product": _TEXT,
    "city": _TEXT,
    "problem": _TEXT,
    "urgency": {"enum": ["low", "medium", "high"]},
    "wants_refund": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_TASK = f"Turn this support ticket into JSON with the keys {', '.join(_FIELDS)}."
_WORDS = {
    "kind": "red/small/wireless/wooden/steel/folding/electric/blue/large/portable/glass/leather",
    "thing": "kettle/lamp/chair/backpack/keyboard/blender/tent/speaker/drill/mirror/heater/scale/fan/camera/desk",
    "city": "Leeds/Porto/Austin/Lyon/Osaka/Perth/Graz/Denver/Cork/Turin/Bergen/Quito/Ottawa/Malaga/Ghent/Pune",
    "fault": "arrived broken/never came/is the wrong size/stopped working after {days} days/has a part missing/"
    "makes a loud noise/was charged twice/came {days} days late/smells of smoke/has a deep scratch",
    "wish": "Please send my money back./I would like a new one./Can you repair it?/I need it by Friday./"
    "There is no hurry./Call me today, please./What should I do?",
}
_TICKETS = (
    "My {kind} {thing} from order {order} {fault}. I live in {city}. {wish}",
    "Order {order}, sent to {city}: the {kind} {thing} {fault}. {wish}",
    "Hello from {city}. The {thing} that I bought, the {kind} one, {fault}. {wish} The order number is {order}.",
)


def compare_with_free_replies(jobs: Jobs) -> None:
    requests = list(map(_request, range(2 * jobs.rows + jobs.tested)))
    inputs, documents = jobs.answer("schema-test", requests[: jobs.tested])
    settings = f"data.limit={jobs.rows}", "run.test=false"
    runs = {
        name: jobs.run(f"schema-{name}", requests[jobs.tested :], *settings, f"data.constraints={constrains}").folder
        for name, constrains in (("free", False), ("constrained", True))
    }
    counts = {name: count_rounds(run, inputs, documents) for name, run in runs.items()}
    rows: list[list[object]] = []
    for name, own in counts.items():
        ratio = paired_ratio(own, counts["free"])
        rows.append(
            [name, pooled_accept_length(own), f"{ratio.value:.2f} ({ratio.low or 0:.2f} to {ratio.high or 0:.2f})"]
        )
    show("Drafts under the schema", ["Trained on replies that are", "Accept length", "Ratio"], rows)

    wave = _serve(inputs, runs["constrained"], documents, folder=jobs.folder / "schema-engine")
    same = sum(list(each.reply) == output for each, output in zip(documents, wave.outputs, strict=True))
    row = [f"{pooled_accept_length(counts['constrained']):.3f}", f"{wave.emitted / wave.rounds:.3f}", same]
    show("The constrained draft's accept length", ["Ours", "llama.cpp's", f"Equal replies of {len(documents)}"], [row])


def _request(number: int) -> Row:
    rng = random.Random(number)
    words = {name: rng.choice(choices.split("/")).format(days=rng.randint(2, 30)) for name, choices in _WORDS.items()}
    ticket = rng.choice(_TICKETS).format(order=rng.randint(100, 99999), **words)
    return {
        "messages": [{"role": "user", "content": f"{_TASK}\n\n{ticket}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "ticket", "schema": _SCHEMA}},
    }


def _serve(inputs: Inputs, run: Path, documents: list[Document], *, folder: Path) -> Wave:
    """Have llama.cpp answer the prompts in fp32, with whole chains of the run's draft."""
    config = inputs.config
    serve = ServeConfig(engine="llama.cpp", concurrency=[1], args=config.serve.args)
    commands = Commands(serve, inputs.pretrained, folder, dtype="f32")
    commands.size_servers([], longest=0)
    command = commands.command(Setting(str(run), Speculation(DEPTH, dtype="f32")))
    with running(command, folder / "server.log", serve.start_minutes) as process:
        client = Client(process.url, config.server)
        server = Server(commands.engine, client, config.sampling, config.eval.max_new_tokens, seed=config.seed)
        return server.serve([each.prompt for each in documents])
