"""What the user leaves unset follows what is served."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import pytest

import draftsmith
from conf.compose import compose_config
from conf.traffic import follow_traffic
from distill import Sampling
from tests import jobs, tiny

SAMPLES = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}


def logged(*settings):
    return {"sampling_settings": list(settings)}


@pytest.mark.parametrize(
    ("overrides", "summary", "defaults", "expected"),
    [
        ([], {}, {}, Sampling()),
        ([], {}, {"top_p": 0.9}, Sampling()),
        ([], {}, {"do_sample": True}, Sampling(1.0)),
        ([], logged({"rows": 9}), SAMPLES, Sampling(0.6, 0.95, 20)),
        ([], logged({"temperature": 0.7, "top_k": -1, "rows": 9}), SAMPLES, Sampling(0.7, 0.95)),
        ([], logged({"temperature": 0, "rows": 9}), SAMPLES, Sampling()),
        ([], logged({"rows": 9}, {"temperature": 1.5, "rows": 1}), {}, Sampling()),
        ([], logged({"rows": 4}, {"temperature": 0.7, "rows": 3}, {"temperature": 1, "rows": 3}), {}, Sampling(0.7)),
        ([], logged({"temperature": 23, "rows": 9}), {}, Sampling()),  # A column about the weather.
        (["sampling.temperature=0"], logged({"temperature": 0.7, "rows": 9}), SAMPLES, Sampling()),
        (["sampling.temperature=1"], {}, SAMPLES, Sampling(1.0, 0.95, 20)),
        (["+experiment=qwen3_8b"], {}, SAMPLES, Sampling(0.7, 0.8, 20)),
        (["+experiment=qwen3_8b"], logged({"temperature": 1, "rows": 9}), SAMPLES, Sampling(1.0, 0.8, 20)),
    ],
)
def test_unset_sampling_follows_the_logs_and_then_the_target(overrides, summary, defaults, expected):
    assert follow_traffic(compose_config(overrides), summary, defaults).sampling == expected


@pytest.fixture
def job(command, small_job):
    return [*small_job, "eval.depths=[2]", "select.evaluations=1", "eval.lookup=false", "train.max_steps=4"]


def test_a_run_samples_as_its_log_does_and_is_found_again(command, job, caplog):
    tiny.write_rows("log.jsonl", [row | {"temperature": 0.7} for row in tiny.read("prompts.jsonl")])
    job += ["data.path=log.jsonl", "train.save_minutes=0"]
    jobs.interrupt(command, 3, "distill", *job)
    report = draftsmith.distill(*job)
    assert "Resuming after step 3" in caplog.text
    assert (report["sampling"]["temperature"], report["trained_for"]["sampling"], report["findings"]) == (
        0.7,
        report["sampling"],
        [],
    )
    greedy = draftsmith.distill(*job, "sampling.temperature=0")
    assert greedy["draft"] != report["draft"]
    assert draftsmith.distill(*job) == report
    assert not any(each["blocks"] for each in draftsmith.evaluate(f"draft={greedy['draft']}")["findings"])
    draftsmith.distill(*job, "sampling.temperature=0", "run.dir=chosen", "run.test=false")
    with pytest.raises(draftsmith.UserError, match=r"sampling\.temperature \(0\.0 -> unset\)"):
        draftsmith.distill(*job, "run.dir=chosen")

    cold = draftsmith.evaluate(
        f"draft={greedy['draft']}", "eval.path=log.jsonl", "eval.limit=3", "eval.max_new_tokens=8"
    )
    assert (cold["sampling"]["temperature"], cold["findings"][0]["name"]) == (0, "sampling_too_cold")


@pytest.mark.parametrize("stored", ["with the draft", "in the run"])
def test_a_stored_draft_brings_its_template_its_sampling_and_its_prompts(command, job, stored):
    Path("own.jinja").write_text(tiny.TEMPLATE.replace("w3", "w7 {{ mark }}"))
    own = "data.template=own.jinja", "data.template_args.mark='w8 w9'", "sampling.temperature=0.7"
    trained = draftsmith.distill(*job, *own, "run.dir=run")
    draft = "run"
    if stored == "in the run":
        Path("run/best/training_template.json").unlink()
    else:
        command("export", "draft=run", "format=native", "run.dir=export")
        Path("own.jinja").unlink()
        draft = "export/native"
    report = draftsmith.evaluate(f"draft={draft}", "eval.path=prompts.jsonl", "eval.limit=2", "eval.max_new_tokens=4")
    assert (report["template"], report["sampling"]) == (trained["template"], trained["sampling"])
    model = draftsmith.load(draft)
    assert model.generate("w5", 2).prompt_ids[-3:] == [7, 8, 9]
    assert len({tuple(model.generate("w5", 8).output_ids) for _ in range(3)}) > 1
    greedy = draftsmith.load(draft, temperature=0)
    assert len({tuple(greedy.generate("w5", 8).output_ids) for _ in range(3)}) == 1
    again = draftsmith.evaluate("draft=run", "run.dir=again")
    assert (again["accept_length"], again["prompts"]) == (trained["accept_length"], 3)


def test_lookup_samples_as_the_target_does(command, model):
    shutil.copytree(model, "target")
    Path("target/generation_config.json").write_text(json.dumps({"eos_token_id": 2, "do_sample": True}))
    speculator = draftsmith.load("lookup", "target")
    assert len({tuple(speculator.generate("w5", 8).output_ids) for _ in range(3)}) > 1


def test_threads_get_the_replies_that_one_alone_would(model):
    speculator = draftsmith.load("lookup", model)
    prompts = [f"w{n} w9 w{n} w9" for n in range(4, 28)]

    def reply(prompt):
        return speculator.generate(prompt, 30).output_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply, prompts)) == list(map(reply, prompts))


def test_own_data_drops_an_experiments_test_set_and_limits():
    config = compose_config(["+experiment=gsm8k_135m", "data.path=mine.jsonl"])
    assert (config.eval.path, config.eval.name, config.data.name, config.data.limit) == (None,) * 4
    assert compose_config(["+experiment=qwen3_8b", "data.path=mine.jsonl"]).data.max_prompt_tokens == 4096
    config = compose_config(["+experiment=gsm8k_135m", "data.path=a.jsonl", "eval.path=b.jsonl", "data.limit=9"])
    assert (config.eval.path, config.data.limit) == ("b.jsonl", 9)
    assert compose_config(["+experiment=smolvlm_256m", "data=self"]).eval.path is None
    assert compose_config(["data=gsm8k", "data.path=copy.jsonl"]).eval.path == "openai/gsm8k"


def test_no_shipped_experiment_gives_its_verdict_for_a_pair_that_no_engine_serves():
    assert not any("with_lookup" in path.read_text() for path in (files("conf") / "experiment").iterdir())


def test_an_engine_gets_enough_test_prompts_to_fill_its_slots():
    launch = ["serve.launch=true", "serve.engine=vllm", "serve.concurrency=[1,32]"]
    assert [compose_config([*launch, *more]).eval.limit for more in ([], ["eval.limit=48"])] == [256, 48]
