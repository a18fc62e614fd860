"""The commands, end to end on a tiny model."""

from pathlib import Path

import pytest
from filelock import FileLock

from distill.drafters.lm import Lm
from distill.targets import Pretrained
from eval.measure import Bench
from eval.select import Comparison
from tests import jobs, tiny
from tests.tiny import read
from train.step import Trainer


@pytest.mark.in_full
def test_the_main_job_writes_the_contracts_files(command, small_job, model, prices, capsys):
    prices["Eagle3"] = 2.0  # No accept length could pay for it.
    two_finalists = "select.evaluations=2", "select.finalists=2"
    command("distill", "+experiment=quickstart", *small_job, "drafter=eagle3", *two_finalists)

    (folder,) = Path("runs").glob("quickstart-*")
    report, samples, data = (read(folder / name) for name in ("report.json", "samples.jsonl", "data.json"))
    rounds = [count for sample in samples for count in sample["rounds"]]
    assert report["format_version"] == 1
    assert report["accept_length"] == sum(rounds) / len(rounds)
    assert max(rounds) <= report["depth"] + 1
    assert report["speedup"]["low"] < report["speedup"]["value"] < report["speedup"]["high"]
    assert report["verdict"] == "do_not_ship"
    assert len(report["selection"]) == 4
    assert len(samples) == report["identical_outputs"] == 3
    assert samples[0]["output_ids"] == tiny.generate(model, samples[0]["prompt_ids"], 12, tiny.STOP)
    assert data["read"] == data["kept"] + sum(data["rejected"].values()) == 40
    assert data["used"] == {"training": 12, "selection": 2, "test": 3}
    assert read(folder / "metrics.jsonl")[-1]["test/speedup"] == report["speedup"]["value"]
    chosen = folder / "checkpoints" / report["checkpoint"] / "model.safetensors"
    assert (folder / "best" / "model.safetensors").read_bytes() == chosen.read_bytes()
    assert len(list((folder / "checkpoints").iterdir())) == 2
    assert "Verdict:" in capsys.readouterr().out
    assert (folder / "report.html").read_text().count("<img") == 7

    command("eval", *small_job, f"draft={folder}", f"eval.depths=[{report['depth']}]", "run.dir=again")
    assert [sample["rounds"] for sample in read("again/samples.jsonl")] == [sample["rounds"] for sample in samples]


def test_the_finalists_have_the_highest_accept_lengths(command, small_job):
    command("distill", *small_job, "train.max_steps=24", "select.evaluations=6", "train.lr=0.1", "run.dir=run")
    scores = {f"step-{row['step']}": row.get("select/accept_length") for row in read("run/metrics.jsonl")[:-1]}
    ranked = sorted((score for score in scores.values() if score), reverse=True)
    assert len(set(ranked)) > 1
    assert sorted((scores[path.name] for path in Path("run/checkpoints").iterdir()), reverse=True) == ranked[:2]


def test_a_sampled_run_with_online_features_writes_no_feature_cache(command, small_job):
    command(
        "distill", *small_job, "sampling.temperature=0.8", "sampling.top_k=10", "features.mode=online", "run.dir=run"
    )
    assert read("run/report.json")["sampling"]["top_k"] == 10
    assert [path.name for path in Path("runs/cache").iterdir()] == ["replies-v1"]


def test_repeating_the_command_resumes(command, small_job, monkeypatch):
    job = [*small_job, "select.evaluations=2", "train.log_every=1"]
    command("distill", *job, "run.dir=whole")
    step = Trainer.step
    taken = []

    def interrupted_once(trainer, number):
        taken.append(number)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", interrupted_once)
    with pytest.raises(SystemExit):
        command("distill", *job, "run.dir=run")
    command("distill", *job, "run.dir=run")
    report = read("run/report.json")
    command("distill", *job, "run.dir=run")

    assert taken == [0, 1, 2, 3, 4, 3, 4, 5]
    assert read("run/report.json") == report
    losses = [
        [(row["step"], row.get("train/loss")) for row in read(f"{run}/metrics.jsonl")] for run in ("run", "whole")
    ]
    assert losses[0] == losses[1]

    command("distill", *job, "run.dir=run", "eval.limit=4")
    assert (read("run/report.json")["prompts"], len(taken)) == (4, 8)


def test_a_folder_is_not_continued_under_other_settings(command, small_job, tmp_path):
    model = tiny.save_model(tmp_path / "own")
    job = [*small_job, f"target.model={model}", "run.dir=run"]
    command("distill", *job)
    with pytest.raises(SystemExit, match=r"train\.max_steps \(6 -> 7\)"):
        command("distill", *job, "train.max_steps=7")
    with pytest.raises(SystemExit, match="belongs to a training run"):
        command("eval", *job, "draft=lookup")
    with FileLock("run/.lock"), pytest.raises(SystemExit, match="Another job"):
        command("distill", *job)
    tiny.save_model(model, seed=1)
    with pytest.raises(SystemExit, match="other weights"):
        command("distill", *job)
    tiny.write_prompts(tmp_path / "prompts.jsonl", 40, seed=1)
    with pytest.raises(SystemExit, match="prompts' content"):
        command("distill", *job)


def test_a_dry_run_loads_no_weights_and_keeps_test_prompts_out_of_training(command, small_job, tmp_path, monkeypatch):
    monkeypatch.setattr(Pretrained, "load", None)
    test = tiny.write_prompts(tmp_path / "dt=2026 é.jsonl", 10)
    command("prepare", *small_job, f"eval.path={test}", "dry_run=true", "run.dir=run")
    assert read("run/data.json")["rejected"] == {"also a test prompt": 10}


def test_the_main_job_uses_the_replies_that_prepare_wrote(command, small_job, caplog):
    command("prepare", *small_job)
    command("distill", *small_job)
    assert "12 cached, 0 to write" in caplog.text
    assert len(list(Path("runs").glob("default-*"))) == 1


def test_lookup_needs_no_training_data(command, model, tmp_path):
    test = tiny.write_prompts(tmp_path / "test.jsonl", 1)
    command(
        "eval", f"target.model={model}", f"eval.path={test}", "draft=lookup", "eval.max_new_tokens=9", "run.dir=run"
    )
    report = read("run/report.json")
    assert [row["depth"] for row in report["test"]] == [3, 5, 7]
    assert (report["speedup"]["low"], report["verdict"]) == (None, "inconclusive")


def test_a_fault_in_saving_shows_during_training(command, small_job, monkeypatch, caplog):
    job = [*small_job, "drafter=lm", "drafter.layers=4", "train.lr=1e-6", "select.evaluations=1"]
    command("distill", *job, "run.dir=sound")
    assert "disagree" not in caplog.text
    monkeypatch.setattr(Lm, "save", lambda self, folder: tiny.save_model(folder, seed=1))
    command("distill", *job, "run.dir=faulty")
    assert "Training and decoding disagree" in caplog.text


def test_a_folder_with_the_users_own_files_is_refused(command, small_job):
    Path("checkpoints/step-1").mkdir(parents=True)
    Path("data.json").write_text('{"prompt": "w5"}')
    with pytest.raises(SystemExit, match=r"its checkpoints, data\.json would be overwritten"):
        command("distill", *small_job, "run.dir=.")
    assert read("data.json") == {"prompt": "w5"}


def test_a_run_is_not_continued_from_a_changed_sibling(command, small_job, tmp_path):
    job = [*small_job, "drafter=lm", f"drafter.model={tiny.save_model(tmp_path / 'sibling')}"]
    command("distill", *job)
    tiny.save_model(tmp_path / "sibling", seed=1)
    with pytest.raises(SystemExit, match="other weights"):
        command("distill", *job)


def test_on_another_runtime_the_depth_is_selected_again(command, small_job):
    command("distill", *small_job, "run.dir=run")
    command("distill", *small_job, "run.dir=run", "runtime.kernels=stock")
    report = read("run/report.json")
    assert [(row["draft"], row["depth"]) for row in report["selection"]] == [(report["checkpoint"], d) for d in (2, 3)]
    assert read("run/selection.json")["runtime"]["kernels"] == "stock"
    command("distill", *small_job, "run.dir=run", "runtime.kernels=stock", "eval.tree_nodes=[4]")
    assert [row["nodes"] for row in read("run/report.json")["selection"]] == [0, 0, 4, 4]


def test_a_failing_arm_does_not_end_a_sweep(command, small_job, capsys):
    with pytest.raises(SystemExit) as stop:
        command("prepare", "-m", *small_job, "dry_run=true", "drafter.taps=[1,2,9],[1,2,3]")
    assert (stop.value.code, len(list(Path("runs").glob("*/data.json")))) == (1, 1)
    assert "from 0 to 3" in capsys.readouterr().err


@pytest.mark.parametrize(("cap", "steps"), [("null", 10), (7, 7)])
def test_a_budget_in_time_sets_the_steps_also_across_a_resume(command, small_job, monkeypatch, cap, steps):
    job = [*small_job, f"train.max_steps={cap}", "train.minutes=1", "select.evaluations=2", "train.log_every=1"]
    job += ["train.lr=0.003", "train.decay=0.5"]
    step = Trainer.step
    taken = []

    def six_seconds(trainer, number):
        taken.append(number)
        if len(taken) == 7:
            raise KeyboardInterrupt
        return step(trainer, number) | {"train/step_seconds": 6.0}

    monkeypatch.setattr(Trainer, "step", six_seconds)
    with pytest.raises(SystemExit):
        command("distill", *job, "run.dir=run")
    command("distill", *job, "run.dir=run")
    rows = read("run/metrics.jsonl")[:-1]
    assert [row["train/seconds"] for row in rows] == [6 * (index + 1) for index in range(steps)]
    assert [row["step"] for row in rows if "select/accept_length" in row] == [-(-steps // 2), steps]
    assert rows[-1]["train/lr"] == pytest.approx(3e-3 / (steps / 2))


def test_a_sweep_over_taps_and_seeds_shares_one_cache_and_trains_the_same(command, small_job):
    job = [*small_job, "sampling.temperature=1", "replies.seed=0", "select.evaluations=1", "eval.depths=[2]"]
    command("distill", "-m", *job, "features.taps=[0,1,2,3]", "seed=0,1", "drafter.taps=[0,1,3],[1,2,3]")
    assert len(list(Path("runs/cache").glob("*/*/*.safetensors"))) == 2
    command("distill", *job, "drafter.taps=[0,1,3]", "run.dir=alone", "cache.dir=other")
    losses = [read(path)[0]["train/loss"] for path in Path("runs").glob("default-*/metrics.jsonl")]
    assert len(set(losses)) == 4
    assert read("alone/metrics.jsonl")[0]["train/loss"] in losses


def test_checkpoints_and_depths_are_chosen_on_the_selection_prompts_and_the_winner_is_tested(
    command, small_job, monkeypatch
):
    decoded = {}
    count = Bench.count
    time = Bench.time_each

    def recording(method):
        def run(bench, decoders, prompts, label):
            conversations = prompts.values() if isinstance(prompts, dict) else prompts
            decoded.setdefault(label, set()).update(conversation.prompt for conversation in conversations)
            return method(bench, decoders, prompts, label)

        return run

    monkeypatch.setattr(Bench, "count", recording(count))
    monkeypatch.setattr(Bench, "time_each", recording(time))
    monkeypatch.setattr(Comparison, "winner", property(lambda comparison: list(comparison.runs)[-1]))
    command("distill", *small_job, "run.dir=run")
    kept = read("run/prompts.json")["kept"]
    selection, test = ({tuple(row["prompt"]) for row in kept[name]} for name in ("selection", "test"))
    assert selection.isdisjoint(test)
    assert decoded == {"Decoding": selection, "Selecting": selection, "Testing": test}
    assert read("run/selection.json")["depth"] == read("run/report.json")["depth"] == 3


def test_checkpoints_are_ranked_on_whole_chains(command, small_job):
    job = [*small_job, "drafter=lm", "drafter.layers=4", "train.lr=1e-6", "select.evaluations=1", "run.test=false"]
    command("distill", *job, "eval.min_confidence=1", "run.dir=run")
    assert read("run/metrics.jsonl")[-1]["select/accept_length"] > 3  # Cut chains would give at most 2.


def test_the_worst_step_comes_before_any_reply_and_training_keeps_its_sizes(command, small_job, monkeypatch):
    has_replies = []
    sizes = set()
    step = Trainer.step

    def rehearse(inputs, summary):
        has_replies.append(bool(list(Path("runs/cache").glob("replies-*/*/*"))))
        return {"micro_batch_tokens": 21}

    monkeypatch.setattr("train.stages.training.rehearse_step", rehearse)
    monkeypatch.setattr(Trainer, "step", lambda own, at: sizes.add(own.config.micro_batch_tokens) or step(own, at))
    job = "distill", *small_job, "run.test=false", "eval.depths=[2]", "select.evaluations=1"
    jobs.interrupt(command, 1, *job)
    assert sizes == {21}
    command(*job)
    assert has_replies == [False]


def test_an_evaluation_takes_the_test_length_that_its_run_derived(command, small_job):
    job = [each for each in small_job if not each.startswith("eval.max_new_tokens")]
    command("distill", *job, "replies.max_new_tokens=12", "run.dir=run")
    command("eval", *job, "draft=run", "run.dir=again")
    assert read("again/report.json")["max_new_tokens"] == read("run/report.json")["max_new_tokens"] == 12
