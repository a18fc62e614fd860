"""VLLM_PYTHON names the Python of an environment with vLLM for a CPU."""

import pytest

from tests import served, tiny
from tests.engines.process import QUIET, measured, serving, tool

pytestmark = pytest.mark.engines
SMALL = "--enforce-eager --max-model-len 256 --max-num-seqs 2 --max-num-batched-tokens 256 --no-enable-prefix-caching"


# DFlash has one layer here: on a CPU, vLLM 0.32 norms every layer's context keys with the first layer's weights.
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("lm", "best"),
        ("eagle3_slim", "best"),
        *((name, form) for name in ("eagle3", "dflash_small") for form in ("best", "speculators", "wrong", "window")),
    ],
)
def test_it_takes_our_rounds_prompt_by_prompt(runs, tmp_path, family, form):
    python = tool("VLLM_PYTHON")
    run = runs[family]
    folder = run / "best"
    counted = run
    if form == "window":
        counted = served.with_a_window(run, tmp_path / "run", **{"is_causal": False} if "dflash" in family else {})
        assert served.expected(counted, runs.target) != served.expected(run, runs.target)
    if form != "best":
        draft = served.with_a_wrong_tap(run, tmp_path / "wrong") if form == "wrong" else counted
        kind = form if form == "speculators" else "native"
        served.draftsmith("export", f"draft={draft}", f"format={kind}", f"run.dir={tmp_path}", "serve.engine=vllm")
        folder = tmp_path / kind
    arguments = served.from_card(folder, "vLLM")[2:]
    if form in ("wrong", "window"):  # With no report beside it, its card would choose bf16.
        arguments[arguments.index("--dtype") + 1] = "float32"
    with serving([python, "-m", "vllm.entrypoints.openai.api_server", "--model", *arguments, *SMALL.split()]) as url:
        report, samples = measured(url, run, tmp_path / "measured", "serve.concurrency=[1,2]")

    expected = served.expected(counted, runs.target)
    assert [sample["output_ids"] for sample in samples] == [counts.output for counts in expected]
    # It counts all that its last round accepts, also past the reply's end.
    ours = [(counts.steps, counts.uncut) for counts in expected]
    theirs = [(sample["verifications"], sample["engine"]["accepted"]) for sample in samples]
    print(ours, theirs)
    assert (theirs == ours) != (form == "wrong")
    assert (report["engine"], report["depth"]) == ("vllm", served.DEPTH)


def test_a_job_launches_it(runs, tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    engine = "serve.engine=vllm", f"serve.command={tool('VLLM_PYTHON')}", f"serve.args=--dtype float32 {SMALL}"
    sizes = "serve.concurrency=[1]", "eval.depths=[3]", "eval.lookup=false", f"run.dir={tmp_path}"
    served.draftsmith("eval", f"draft={runs['eagle3']}", "serve.launch=true", *engine, *sizes)
    report = tiny.read(tmp_path / "report.json")
    best = report["concurrency"][0]["best_draft"]
    assert best["accept_length"] == pytest.approx(report["loop"]["accept_length"], rel=0.05)
    assert best["same_outputs"] == report["prompts"]
