"""Heads and EAGLE-3 on a tiny Qwen3.5. LLAMA_CPP_SOURCE names the checkout that LLAMA_SERVER_HEADS was built from."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.schema import ServerConfig
from distill.drafters.feedback import FeedbackState
from distill.drafters.mtp import Mtp
from distill.engines.client import Client
from distill.engines.llama_cpp import LlamaCppServer
from tests import served, tiny
from tests.engines.process import measured, serving, tool
from tests.engines.test_llama_cpp import DRAFT_FP32, FP32, exported
from tests.engines.test_vllm import SMALL

pytestmark = pytest.mark.engines
# The converter knows tokenizers by their hashes, and has none for the tiny one.
CONVERT = """
import runpy, sys
sys.path[:0] = [source := sys.argv.pop(1), source + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def runs_on(tmp_path_factory):
    return functools.cache(lambda kind: served.Runs(tmp_path_factory.mktemp(kind), kind))


def converted(folder, path, flag):
    if not path.exists():
        options = [folder, flag, "--outtype", "f32", "--outfile", path]
        subprocess.run([sys.executable, "-c", CONVERT, tool("LLAMA_CPP_SOURCE"), *options], check=True)
    return path


def spoilt(run, folder, fault):
    """A copy of a tuned Qwen head, as a writer with that fault would have saved it."""
    if not fault:
        return run
    path = shutil.copytree(run / "best", folder) / "model.safetensors"
    tensors = load_file(path)
    if fault == "order":
        tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].roll(128, 1)
    else:
        tensors["mtp.pre_fc_norm_hidden.weight"] -= 1
    save_file(tensors, path, {"format": "pt"})
    return folder


def with_llama_cpps_first_row(draft, tokens, features):
    """It pairs the prompt's first token with the last state of the request before, and at first with zeros."""
    return FeedbackState(draft, [0, *tokens], torch.cat([torch.zeros_like(features[:1]), features]))


@pytest.mark.parametrize(
    ("kind", "family", "fault"),
    [
        *(("qwen3_5_text", "mtp", fault) for fault in (None, "norm", "order")),
        *(("qwen3_5_text", "eagle3", fault) for fault in (None, "tap")),
        *((kind, "mtp", None) for kind in ("qwen3_5_moe_text", "qwen3_next")),
    ],
)
def test_llama_cpp_takes_our_rounds(runs_on, tmp_path, monkeypatch, kind, family, fault):
    binary, runs = tool("LLAMA_SERVER_HEADS"), runs_on(kind)
    run, wrong = runs[family], tmp_path / "wrong"
    draft = served.with_a_wrong_tap(run, wrong) if fault == "tap" else spoilt(run, wrong, fault)
    _, _, *arguments = exported(draft, tmp_path / "out")
    model, theirs = converted(runs.target, runs.folder / "target.gguf", "--no-mtp"), []
    for prompt in served.prompts(run):
        with serving([binary, "-m", model, *arguments, *FP32, *DRAFT_FP32]) as url:
            wave = LlamaCppServer(Client(url, ServerConfig()), tiny.GREEDY, served.LENGTH, 0).serve([prompt])
        theirs.append((wave.outputs[0], wave.counters.steps, wave.counters.accepted))

    print("Without the first row:", [(c.steps, c.uncut) for c in served.expected(run, runs.target)])
    monkeypatch.setattr(Mtp, "start", with_llama_cpps_first_row)
    ours = [
        (c.output, c.steps, len(c.output) - 1 - c.steps if len(c.output) == served.LENGTH else c.uncut)
        for c in served.expected(run, runs.target)
    ]
    print([each[1:] for each in ours], [each[1:] for each in theirs])
    assert [each[0] for each in theirs] == [each[0] for each in ours]
    assert (theirs == ours) != bool(fault)


@pytest.mark.parametrize(("family", "fault"), [("mtp", None), ("mtp", "norm"), ("mtp", "order"), ("eagle3", None)])
def test_vllm_takes_our_rounds(runs_on, tmp_path, family, fault):
    python, runs = tool("VLLM_PYTHON"), runs_on("qwen3_5_text")
    run = runs[family]
    served.draftsmith(
        "export", f"draft={spoilt(run, tmp_path / 'wrong', fault)}", "format=native", f"run.dir={tmp_path}"
    )
    arguments = served.from_card(tmp_path / "native", "vLLM")[2:]
    arguments[arguments.index("--dtype") + 1] = "float32"
    with serving([python, "-m", "vllm.entrypoints.openai.api_server", "--model", *arguments, *SMALL.split()]) as url:
        _, samples = measured(url, run, tmp_path / "measured")
    ours = [(c.output, c.steps, c.uncut) for c in served.expected(run, runs.target)]
    theirs = [(sample["output_ids"], sample["verifications"], sample["engine"]["accepted"]) for sample in samples]
    print([each[1:] for each in ours], [each[1:] for each in theirs])
    assert [each[0] for each in theirs] == [each[0] for each in ours]
    assert (theirs == ours) != bool(fault)
