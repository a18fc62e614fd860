"""No command loses what the user or another command made, and a resumed run ends as it would have."""

import random
import shutil
from pathlib import Path

import pytest

import draftsmith
from distill.targets.generation import ReplyWriter
from tests import jobs, tiny
from tests.train.made_once import made_once
from train.stored.best import restore_if_damaged


@pytest.fixture
def job(command, small_job):
    small = "eval.depths=[2] select.evaluations=1 select.limit=1 eval.lookup=false eval.min_speedup=0.001"
    return [*small_job, *small.split(), "data.path=prompts.jsonl", "run.dir=run"]


@pytest.fixture
def finished(command, job, tmp_path_factory):
    made_once(tmp_path_factory, "finished for keeps", lambda: command("distill", *job))


def edit(path, change):
    Path(path).write_text(change(Path(path).read_text()))


def test_notes_below_a_card_stay_while_the_card_is_renewed(command, job, finished):
    export = "export", "draft=run", "format=native", "run.dir=export"
    command(*export)
    cards = Path("run/best/README.md"), Path("export/native/README.md")
    for card in cards:
        edit(card, lambda text: f"{text}\nMy notes\n")
    draftsmith.distill(*job, "eval.min_speedup=1000")
    command(*export)
    for card in cards:
        assert card.read_text().endswith("\nMy notes\n")
        assert ("Do not ship" in card.read_text(), "Ship at" in card.read_text()) == (True, False)


def test_a_card_that_was_edited_inside_is_left_alone_even_when_its_draft_is_restored(command, job, finished):
    edit("run/best/README.md", lambda text: text.replace("# A draft", "# Our draft"))
    edited = Path("run/best/README.md").read_text()
    for _ in range(2):
        Path("run/best/config.json").write_text("{")
        restore_if_damaged(Path("run"))
    command("distill", *job)
    assert Path("run/best/README.md").read_text() == edited
    assert "# A draft" in Path("run/best/README.new.md").read_text()
    assert len(list(Path("run").glob("best.damaged*"))) == 2


def test_a_card_with_no_mark_is_renewed_and_neither_its_notes_nor_its_secret_are_mishandled(command, job, finished):
    edit(
        "run/best/README.md", lambda text: text.partition("<!--")[0].replace("# A", "--api-key S3CRET\n# A") + "Mine\n"
    )
    edit("run/settings.json", lambda text: text.replace('"serve.args": null', '"serve.args": "--api-key S3CRET"'))
    command("distill", *job)
    assert Path("run/best/README.md").read_text().endswith("-->\n\nMine\n")
    assert "--api-key REDACTED" in Path("run/best/README.old.md").read_text()
    assert [path for path in Path("run").rglob("*.*") if path.is_file() and b"S3CRET" in path.read_bytes()] == []


def test_an_export_does_not_overwrite_an_edited_file(command, job, finished):
    export = "export", "draft=run", "format=native", "run.dir=export"
    command(*export)
    edit("export/native/config.json", lambda text: text.replace("2048", "4096"))
    with pytest.raises(SystemExit, match=r"changes to config\.json"):
        command(*export)


def test_training_does_not_overwrite_an_evaluation(command, job):
    command("eval", *job, "draft=lookup")
    before = Path("run/data.json").read_text()
    for name in ("distill", "prepare"):
        with pytest.raises(SystemExit, match="belongs to a run of `draftsmith eval`"):
            command(name, *job)
    assert Path("run/data.json").read_text() == before


def test_an_engine_named_in_mid_run_does_not_change_the_draft(command, job):
    job += ["drafter.taps=[1,2,3]", "select.evaluations=2", "run.test=false"]
    jobs.interrupt(command, 4, "distill", *job)
    begun = tiny.read("run/checkpoints/step-3/config.json")
    command("distill", *job, "serve.engine=vllm")
    assert tiny.read("run/checkpoints/step-6/config.json") == begun


def test_a_budget_can_be_set_and_changed_when_a_run_resumes(command, job, caplog):
    job = [*(each for each in job if "max_steps" not in each), "train.save_minutes=0", "train.max_steps=12"]
    jobs.interrupt(command, 3, "distill", *job)
    jobs.interrupt(command, 6, "distill", *job, "run.minutes=5")
    first = tiny.read("run/budget.json")["sizes"]["training_minutes"]
    command("distill", *job, "run.minutes=7")
    assert tiny.read("run/budget.json")["sizes"]["training_minutes"] == pytest.approx(first + 2)
    assert all(f"Resuming after step {step}" in caplog.text for step in (3, 6))


def test_a_job_killed_after_its_report_still_logs_the_test_once(command, job, monkeypatch):
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr("train.stages.report.write_card", lambda *_, **__: 1 / 0)
        command("distill", *job)
    for _ in range(2):
        report = draftsmith.distill(*job)
    tested = [row for row in tiny.read("run/metrics.jsonl") if "test/speedup" in row]
    assert [(row["step"], row["test/speedup"]) for row in tested] == [(6, report["speedup"]["value"])]
    assert Path("run/best/README.md").exists()


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    return tiny.save_sure_model(tmp_path_factory.mktemp("sure"))


@pytest.fixture(scope="module")
def own_replies(sure):
    """The sure target's replies, by prompt."""
    writer = ReplyWriter(tiny.load_target(sure), tiny.GREEDY, 24)
    return {document.prompt: list(document.reply) for document, _ in writer.write(tiny.prompts(30))}


def log_with(reply):
    return tiny.write_rows("log.jsonl", [{"prompt_ids": ids, "output_ids": reply(ids)} for ids in tiny.prompts(30)])


def random_tokens(prompt, count):
    return random.Random(str(prompt)).choices(range(3, 64), k=count)


@pytest.mark.parametrize("kind", ["random", "constant", "mostly random"])
def test_logged_nonsense_stops_the_job_before_training(job, sure, own_replies, kind):
    def reply(prompt):
        if kind == "mostly random" and random.Random(str(prompt)).random() > 0.8:
            return own_replies[prompt][:12]
        return [0] * 12 if kind == "constant" else random_tokens(prompt, 12)

    with pytest.raises(draftsmith.UserError, match="little better than random"):
        draftsmith.distill(*job, f"target.model={sure}", f"data.path={log_with(reply)}", "replies.source=logged")
    assert not Path("run/states").exists()


def test_a_log_of_the_targets_own_replies_has_no_finding_and_anothers_has(job, sure, own_replies, model):
    def findings(target, reply):
        shutil.rmtree("run", ignore_errors=True)
        logs = [f"data.path={log_with(reply)}", "replies.source=logged", "data.limit=null"]
        report = draftsmith.distill(*job, f"target.model={target}", "train.max_steps=1", *logs)
        return [each["name"] for each in report["findings"]], report["verdict"]

    assert findings(sure, lambda prompt: own_replies[prompt][:12]) == ([], "ship")
    partly_other = findings(sure, lambda prompt: own_replies[prompt] + random_tokens(prompt, 8))
    assert partly_other == (["foreign_replies"], "ship")
    blind = findings(model, lambda prompt: random_tokens(prompt, 12))
    assert blind == (["nonsense_replies"], "inconclusive")  # A target this unsure cannot call them hopeless.
