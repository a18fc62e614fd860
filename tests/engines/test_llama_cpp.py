"""LLAMA_SERVER names conda-forge's llama-server, and LLAMA_SERVER_HEADS one that knows every family."""

import shlex

import pytest
from safetensors.torch import load_file

from conf.schema import ServerConfig
from distill import Sampling
from distill.engines import engine_of, engines, sampling_fields
from distill.engines.client import Client
from distill.engines.server import Server
from tests import served, tiny
from tests.engines.process import measured, serving, tool

pytestmark = pytest.mark.engines
FP32 = ["--offline", "-t", "1", "-c", "1024", "-np", "2", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
TAPPED = "eagle3", "dflash", "dflash2", "dspark"
DRAFT_FP32 = ["-ctkd", "f32", "-ctvd", "f32"]


def exported(draft, folder, *settings):
    served.draftsmith("export", f"draft={draft}", "format=gguf", f"run.dir={folder}", "eval.depths=[3]", *settings)
    return served.from_card(folder / "gguf", "llama.cpp")[1:]


@pytest.mark.parametrize(
    ("setting", "family", "wrong"),
    [
        ("LLAMA_SERVER", "lm", False),
        ("LLAMA_SERVER_HEADS", "lm", False),
        ("LLAMA_SERVER_HEADS", "dflash2_small", False),
        ("LLAMA_SERVER_HEADS", "eagle3_slim", False),
        *(("LLAMA_SERVER_HEADS", name, wrong) for name in TAPPED for wrong in (False, True)),
    ],
)
def test_it_takes_our_rounds_prompt_by_prompt(runs, tmp_path, setting, family, wrong):
    binary = tool(setting)
    run = runs[family]
    draft = served.with_a_wrong_tap(run, tmp_path / "wrong") if wrong else run
    assert agrees(binary, draft, run, runs.target, tmp_path) != wrong


@pytest.mark.parametrize(
    "part", ["attention_conv.kernel_projection.weight", "mlp_conv.kernel_projection.weight", "successor_codebook"]
)
def test_a_wrong_part_of_dflash2_changes_its_rounds_as_it_does_ours(runs, tmp_path, part):
    binary = tool("LLAMA_SERVER_HEADS")
    run = runs["dflash2"]
    wrong = served.with_a_wrong_part(run, tmp_path / "run", part)
    assert not agrees(binary, wrong, run, runs.target, tmp_path / "right")
    assert agrees(binary, wrong, run, runs.target, tmp_path / "wrong", counted=wrong)


def test_a_quantised_dflash2_keeps_its_accept_length(runs, tmp_path):
    binary = tool("LLAMA_SERVER_HEADS")
    run = runs["dflash2"]
    with serving([binary, *exported(run, tmp_path / "out", "export.dtype=q8_0"), *FP32]) as url:
        report, _ = measured(url, run, tmp_path / "measured")
    assert report["accept_length"] == pytest.approx(tiny.read(run / "report.json")["accept_length"], rel=0.15)


@pytest.mark.parametrize(
    "fields", [{}, {"is_causal": False}, {"is_causal": False, "layer_types": ["full_attention", "sliding_attention"]}]
)
def test_it_takes_our_rounds_with_a_window(runs, tmp_path, fields):
    binary = tool("LLAMA_SERVER_HEADS")
    run = runs["dflash"]
    windowed = served.with_a_window(run, tmp_path / "run", **fields)
    assert served.expected(windowed, runs.target) != served.expected(run, runs.target)
    assert agrees(binary, windowed, run, runs.target, tmp_path, counted=windowed)


def agrees(binary, draft, run, target, tmp_path, counted=None):
    """Whether the engine, with `draft`, counts on the run's prompts what our loop does with its own, or `counted`."""
    arguments = exported(draft, tmp_path / "out")
    with serving([binary, *arguments, *FP32, *DRAFT_FP32]) as url:
        report, samples = measured(url, run, tmp_path / "measured")

    expected = served.expected(counted or run, target)
    assert [sample["output_ids"] for sample in samples] == [counts.output for counts in expected]
    # It drafts no further than the reply may go, and its last round keeps room for the target's own token.
    ours = [(c.steps, len(c.output) - 1 - c.steps if len(c.output) == served.LENGTH else c.uncut) for c in expected]
    theirs = [(sample["verifications"], sample["engine"]["accepted"]) for sample in samples]
    print(ours, theirs)
    assert report["depth"] == served.DEPTH
    return theirs == ours


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3", {"rope_type": "linear", "factor": 4.0}),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}),
    ],
)
def test_other_exported_models_write_what_transformers_does(tmp_path, kind, rope):
    binary = tool("LLAMA_SERVER")
    model = served.save_target(tmp_path / kind, kind, **rope)
    prompt = [1, 70, 80, 90, 75]
    arguments = exported(model, tmp_path / "out", f"target.model={model}")
    with serving([binary, *arguments[:2], *FP32]) as url:
        server = Server(engines()["llama.cpp"], Client(url, ServerConfig()), tiny.GREEDY, max_new_tokens=24, seed=0)
        wave = server.serve([tuple(prompt)])
    assert wave.outputs == [tiny.generate(model, prompt, 24, tiny.STOP)]
    assert wave.tokens > 5


def test_two_servers_give_a_speedup_and_a_missing_draft_is_named(runs, tmp_path):
    binary = tool("LLAMA_SERVER")
    run = runs["lm"]
    arguments = exported(run, tmp_path / "out", "export.dtype=q8_0")
    with serving([binary, *arguments, *FP32]) as url, serving([binary, *arguments[:2], *FP32]) as plain:
        report, _ = measured(url, run, tmp_path / "both", f"serve.baseline_url={plain}", "serve.concurrency=[2]")
        with pytest.raises(SystemExit, match="speculation is off"):
            measured(plain, run, tmp_path / "off")
    assert [row["concurrency"] for row in report["concurrency"]] == [1, 2]
    assert all(row["speedup"]["low"] < row["speedup"]["high"] for row in report["concurrency"])


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_replies_fetched_from_it_are_the_targets_own(tmp_path, command, api):
    """On a real model, whose replies are text."""
    binary = tool("LLAMA_SERVER")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    arguments = exported(model, tmp_path / "out", f"target.model={model}", "export.dtype=f32", "export.target=false")
    asked = ["Say hi.", "What is 2+2?", "Name a colour.", "Tell a long story.", "Explain rain.", "Yes or no?", "Hello"]
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in asked])
    job = [
        f"target.model={model}",
        f"data.path={data}",
        "data.limit=6",
        "replies.max_new_tokens=30",
        "runtime.training_precision=fp32",
        "features.mode=online",
    ]
    command("prepare", *job, "cache.dir=local")
    with serving([binary, "-m", arguments[3], *FP32]) as url:
        command("prepare", *job, "cache.dir=fetched", "replies.source=server", f"server.url={url}", f"server.api={api}")
    shards = (tmp_path.glob(f"{name}/replies-*/*/*.safetensors") for name in ("local", "fetched"))
    replies = [{key: ids.tolist() for path in own for key, ids in load_file(path).items()} for own in shards]
    assert replies[0] == replies[1]
    assert {reply[-1] == tiny.STOP for reply in replies[1].values()} == {True, False}


@pytest.mark.parametrize("family", ["eagle3", "dspark", "lm"])
def test_a_job_launches_it_and_the_cards_command_serves(runs, tmp_path, family):
    engine = "serve.engine=llama.cpp", f"serve.command={tool('LLAMA_SERVER_HEADS')}", "serve.args=--offline -t 1"
    sizes = "serve.concurrency=[1,2]", "eval.depths=[3]", f"run.dir={tmp_path}"
    served.draftsmith("eval", f"draft={runs[family]}", "serve.launch=true", *engine, *sizes)
    report = tiny.read(tmp_path / "report.json")
    rows = [row for level in report["tuning"] for row in level["timed"]]
    assert {row["speculation"]["dtype"] for row in rows} >= {"q8_0"}
    assert "ngram" in report["lookup"]["command"]
    best = report["concurrency"][0]["best_draft"]
    with serving(shlex.split(best["command"])) as url:
        again, _ = measured(url, runs[family], tmp_path / "again", "eval.depths=[3]")
    assert again["accept_length"] == pytest.approx(best["accept_length"], rel=0.1)
    assert best["accept_length"] > 1.1


def test_it_samples_from_our_nucleus_when_given_our_fields(tmp_path):
    binary = tool("LLAMA_SERVER")
    model = served.save_target(tmp_path / "target")
    prompt = [1, 70, 80, 90, 75]
    sampling = Sampling(0.15, 0.5)
    target = tiny.load_target(model)
    logits = target.logits(target.forward_packed([prompt], ()).final[-1:])
    nucleus = set(sampling.probabilities(logits)[0].nonzero().flatten().tolist())
    with serving([binary, *exported(model, tmp_path / "out", f"target.model={model}")[:2], *FP32]) as url:
        client = Client(url, ServerConfig())

        def first_tokens(fields):
            body = fields | {"prompt": prompt, "n_predict": 1, "return_tokens": True}
            return {client.json("/completion", body | {"seed": seed})["tokens"][0] for seed in range(100)}

        assert first_tokens(sampling_fields(sampling, engine_of(client))) == nucleus
        assert first_tokens(sampling_fields(sampling, None)) > nucleus
