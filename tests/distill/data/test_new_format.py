"""A new log format is one file."""

import base64
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import distill.data
from distill import UserError
from tests import chats, tiny

ADAPTER = """
from distill.data.values import pick
from distill.data.vendors.base import IMAGE, Vendor, Words, pick_fields


class Helpdesk(Vendor):
    words = Words(
        envelopes=("wire.sent",),
        conversations=("script",),
        threads=("ticket",),
        roles={"user": ("caller",), "assistant": ("clerk",), "tool": ("backend",)},
        settings=("knobs",),
        constraints={"stop": ("halt_at",)},
        endings=("why_over",),
        unfinished=("out_of_ink",),
    )

    def request(self, fields):
        return pick_fields(fields, messages="script", tools="kit", temperature="knobs.heat", response="received")

    def entry(self, entry):
        return entry | pick_fields(entry, role="who", content="said.bits") if "who" in entry else None

    def part(self, part):
        if "use" in part:
            return {"tool_calls": [pick_fields(part, name="use", arguments="given")]}
        return pick_fields(part, content="words", **{IMAGE: "snap.b64"}) or None

    def is_content(self, part):
        return "words" in part

    def tools(self, tool):
        return [pick_fields(tool, name="gadget", parameters="takes")] if "gadget" in tool else None

    def response(self, body):
        return [body["verdict"]] if pick(body, "verdict.who") else None
"""


def line(who, *bits, **beside):
    return {"who": who, "said": {"bits": list(bits)}} | beside


def logged(question, ticket, ending="over"):
    script = [
        line("caller", {"snap": {"b64": base64.b64encode(b"photo" * 12).decode()}}, {"words": question}),
        line("clerk", {"use": "shelf", "given": {"isbn": "42"}}),
        line("backend", {"words": "7"}),
    ]
    sent = {"script": script, "kit": [{"gadget": "shelf", "takes": {}}], "knobs": {"heat": 0.7, "haltAt": ["END"]}}
    verdict = line("clerk", {"words": "Row 7."}, why_over=ending)
    return {"ticket_id": ticket, "wire": {"sent": json.dumps(sent)}, "received": {"verdict": verdict}}


LOG = [logged("Where?", "a"), logged("Which?", "a", "out_of_ink"), logged("How?", "b"), logged("When?", "c")]
TEMPLATE = chats.MAPPED_ARGUMENTS.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<picture>' }}{% endfor %}{% endif %}",
)
TOKENIZER = chats.tokenizer(TEMPLATE)


class Store:
    """Takes the place of `Images`, which needs a target with a processor."""

    def __init__(self):
        self.contents = set()

    def add(self, content, path):
        self.contents.add(content)
        return "0" * 64

    def prompt(self, text, names):
        return tuple(TOKENIZER.encode(text, add_special_tokens=False))


def read(data, path, store):
    renderer = data.Renderer(data.Template(TOKENIZER), 400, frozenset([2]), images=store)
    return renderer, data.read_prompts([data.Source(str(path))], renderer, logged=True)


@pytest.fixture
def with_adapter(tmp_path, monkeypatch):
    """Import a copy of `distill.data` that has one more file."""
    shutil.copytree(Path(distill.data.__file__).parent, tmp_path / "data")
    (tmp_path / "data/vendors/helpdesk.py").write_text(ADAPTER)

    def unload():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[:2] == ["distill", "data"]}

    monkeypatch.setattr(distill, "__path__", [str(tmp_path), *distill.__path__])
    monkeypatch.delattr(distill, "data")
    shipped = unload()
    try:
        yield importlib.import_module("distill.data")
    finally:
        unload()
        sys.modules.update(shipped)


def test_the_format_is_unknown_without_its_file(tmp_path):
    with pytest.raises(UserError, match="no prompt field"):
        read(distill.data, tiny.write_rows(tmp_path / "log.jsonl", LOG), Store())


def test_one_file_reads_a_format_with_its_own_envelope_roles_tools_images_and_response(with_adapter, tmp_path):
    store = Store()
    renderer, reading = read(with_adapter, tiny.write_rows(tmp_path / "log.jsonl", LOG), store)
    whole, cut = (list(renderer.turns(each, logged=True)) for each in reading.conversations[:2])
    asked = '[{"name": "shelf", "parameters": {}}]<|user|><picture>Where?</s><|assistant|>'
    assert [(TOKENIZER.decode(turn.prompt), TOKENIZER.decode(turn.reply)) for turn in whole] == [
        (asked, "shelf(isbn=42)</s>"),
        (f"{asked}shelf(isbn=42)</s><|tool|>7</s><|assistant|>", "Row 7.</s>"),
    ]
    assert TOKENIZER.decode(cut[-1].reply) == "Row 7."
    assert store.contents == {b"photo" * 12}
    assert reading.linker.link().groups.tolist() == [0, 0, 1, 2]
    counts = reading.counts()
    assert counts["sampling"] == {"temperature": {"0.7": 4}}
    assert list(counts["lost"]) == ["the request's stop"]
