"""Users' data through the commands."""

import random
from pathlib import Path

import pytest

from distill import Document
from distill.data import parse_row
from distill.targets import Pretrained
from distill.targets.generation import ReplyWriter
from tests import chats, tiny
from tests.tiny import read, write_rows
from train import prepare
from train.data.turns import Turns

WORDS = [f"w{token}" for token in range(10, 40)]


@pytest.fixture
def documents(command, small_job, monkeypatch):
    """Runs train.prepare on some rows, and returns its corpus."""

    def run(rows, *overrides):
        found = []
        monkeypatch.setattr(prepare, "show_documents", lambda documents, _: found.extend(documents))
        command("prepare", *small_job, f"data.path={write_rows('rows.jsonl', rows)}", "data.limit=null", *overrides)
        return found

    return run


def test_each_logged_turn_is_learnt_once_however_often_the_log_repeats_it(documents, monkeypatch):
    monkeypatch.setattr(ReplyWriter, "write", None)
    rows = [chats.said(*[word, "w5 w6", "w7", "w8 w9"][:end]) for word in WORDS for end in (2, 4)]
    Path("own.jinja").write_text(tiny.TEMPLATE.replace("{{ m.c", "{% if m.role == 'assistant' %}w3 {% endif %}{{ m.c"))
    found = documents(rows, "replies.source=logged", "data.template=own.jinja")
    token = found[0].prompt[1]
    assert len(found) == len(set(found)) == 2 * 18
    assert {document for document in found if document.prompt[1] == token} == {
        Document((1, token, 2, 3), (5, 6, 2)),
        Document((1, token, 2, 3, 5, 6, 2, 7, 2, 3), (8, 9, 2)),
    }


def test_a_logged_reply_that_is_too_long_is_cut_with_a_warning_and_no_end_token(documents, caplog):
    found = documents(
        [chats.said(word, "w5 w6 w7") for word in WORDS], "replies.source=logged", "replies.max_new_tokens=2"
    )
    assert {document.reply for document in found} == {(5, 6)}
    assert "18 logged replies were cut" in caplog.text


@pytest.mark.parametrize(("extra", "cause"), [({}, "no logged reply"), ({"reply_ids": [2]}, "no supervised token")])
@pytest.mark.parametrize("dry_run", [True, False])
def test_no_supervised_token_is_an_error(documents, extra, cause, dry_run):
    with pytest.raises(SystemExit, match=cause):
        documents([{"prompt_ids": [1, n]} | extra for n in range(5, 30)], "replies.source=logged", f"dry_run={dry_run}")


def test_a_later_user_turn_is_trained_on_after_the_targets_own_reply(documents):
    found = documents([{"turns": [word, "w5"]} for word in WORDS])
    firsts = {document.prompt[1]: document.reply for document in found if len(document.prompt) == 4}
    seconds = [document.prompt for document in found if len(document.prompt) > 4 and document.prompt[1] in firsts]
    assert len(seconds) > 10
    for prompt in seconds:
        assert prompt[3:] == (*(token for token in firsts[prompt[1]] if token != 2), 2, 5, 2, 3)


def test_prepare_shows_the_supervised_tokens_and_no_control_character(command, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", tokens=259)
    chats.tokenizer().save_pretrained(model)
    write_rows("rows.jsonl", [chats.said(f"[bold]{n}\x1b[2J", "Yes, so") for n in range(9)])
    command("prepare", f"target.model={model}", "data.path=rows.jsonl", "replies.source=logged", "dry_run=true")
    shown = capsys.readouterr().out
    assert shown.count("\\x1b[2J</s>\n<|assistant|>Y[[es, so</s>]]") == shown.count("[bold]") == 3


def test_sources_are_mixed_by_weight_and_each_is_a_slice(command, small_job):
    Path("mine.csv").write_text("Text\n" + "\n".join(WORDS[:10]))
    sources = "[{path:prompts.jsonl,label:old},{path:mine.csv,weight:3,fields:{prompt:text}}]"
    command("distill", *small_job, f"data.path={sources}", "eval.limit=4", "run.dir=run")
    assert read("run/data.json")["sources"] == [
        {"label": "old", "training": 3, "distinct": 3},
        {"label": "mine.csv", "training": 9, "distinct": 6},
    ]
    assert {row["name"]: row["prompts"] for row in read("run/report.json")["slices"]["source"]} == {
        "old": 2,
        "mine.csv": 2,
    }


def test_a_repeated_row_is_trained_on_as_often(documents):
    Path("few.txt").write_text("w5\nw6")
    found = documents([{"prompt": word} for word in WORDS], "data.path=[rows.jsonl,{path:few.txt,weight:1}]")
    assert sum(document.prompt[1] == 5 for document in found) == 9


def test_fields_and_template_arguments_are_set_from_the_command_line(documents):
    Path("own.jinja").write_text("{{ messages[0].content }} {{ last }}")
    settings = "data.fields.prompt=text", "data.template=own.jinja", "data.template_args.last=w9"
    assert {document.prompt[-1] for document in documents([{"text": word} for word in WORDS], *settings)} == {9}


def test_the_target_writes_its_own_prompts_once(command, small_job, monkeypatch):
    write = ReplyWriter.write
    rng = random.Random(0)
    blocks = []

    def attempts(writer, prompts, *others):
        if len(set(prompts)) > 1 or not prompts:
            return write(writer, prompts, *others)
        blocks.append(prompts[0])
        good = [(*rng.sample(range(3, 64), 9), 2) for _ in prompts[:20]]
        bad = [good[0], (*good[1][:-1], 5, 2), (5, 2), (7, 8, 9, 10, 11), (9, 8, 1, 7, 6, 2), (*[5, 6] * 20, 2)]
        return ((Document(prompts[0], reply), None) for reply in good + bad)

    monkeypatch.setattr(ReplyWriter, "write", attempts)
    job = [override for override in small_job if not override.startswith("data.path")]
    with monkeypatch.context() as patch:
        patch.setattr(Pretrained, "load", None)
        command("distill", *job, "data=self", "dry_run=true")
    command("distill", *job, "data=self", "run.dir=run")
    command("eval", *job, "data=self", "draft=run", "run.dir=again")
    (path,) = Path("runs/cache").glob("prompts-v1/*/prompts.jsonl")
    texts = [row["prompt"].split() for row in read(path)]
    assert blocks == [(1,), (1,)]
    assert len({tuple(words[:9]) for words in texts}) == len(texts) == 32
    assert {len(words) for words in texts} <= {9, 10}
    assert read("again/samples.jsonl")[0]["prompt_ids"] == read("run/samples.jsonl")[0]["prompt_ids"]


def test_a_rows_own_response_goes_before_its_stripped_copy_in_later_history():
    renderer = chats.renderer(chats.THINKING)
    first = chats.said("Q", "A")
    first[1]["reasoning"] = "so"
    rows = renderer.conversations([parse_row(row, {}).content for row in (chats.said("Q", "A", "R", "B"), first)])
    groups = Turns(renderer, ()).groups(rows, logged=True)
    replies = [renderer.tokenizer.decode(turn.reply) for group in groups for turn in group.turns]
    assert replies == ["<think></think>B</s>", "<think>so</think>A</s>"]


def test_a_test_prompt_is_not_learnt_as_an_earlier_turn_of_other_conversations(documents):
    """So many rows continue the opening differently that they are not held out with it."""
    rows = [chats.said("w5", "w6", f"{word} w7") for word in WORDS]
    found = documents(rows, f"eval.path={write_rows('test.jsonl', [{'prompt': 'w5'}])}")
    assert len(found) > 10
    assert (1, 5, 2, 3) not in {document.prompt for document in found}
