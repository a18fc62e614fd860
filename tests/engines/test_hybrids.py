"""Heads and EAGLE-3 on a tiny Qwen3.5. LLAMA_CPP_SOURCE names the checkout that LLAMA_SERVER_HEADS was built from."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.schema import ServerConfig
from distill.drafters.feedback import FeedbackDrafting
from distill.drafters.mtp import Mtp
from distill.engines import engines
from distill.engines.client import Client
from distill.engines.server import Server
from tests import served, tiny
from tests.engines.process import QUIET, serving, tool
from tests.engines.test_llama_cpp import DRAFT_FP32, FP32, exported

pytestmark = pytest.mark.engines
WHOLE_PROMPTS = "--ctx-checkpoints", "0"  # Or it reads a prompt in parts, which moves EAGLE-3's counts a little.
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
    return functools.cache(
        lambda kind: served.Runs(tmp_path_factory.mktemp(kind), kind, 0.15 if "moe" in kind else 0.3)
    )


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
    return FeedbackDrafting(draft, [0, *tokens], torch.cat([torch.zeros_like(features[:1]), features]))


@pytest.mark.parametrize(
    ("kind", "family", "fault"),
    [
        *(("qwen3_5_text", "mtp", fault) for fault in (None, "norm", "order")),
        *(("qwen3_5_text", "eagle3", fault) for fault in (None, "tap")),
        ("qwen3_5_moe_text", "mtp", None),
    ],
)
def test_llama_cpp_takes_our_rounds(runs_on, tmp_path, monkeypatch, kind, family, fault):
    binary = tool("LLAMA_SERVER_HEADS")
    runs = runs_on(kind)
    run = runs[family]
    wrong = tmp_path / "wrong"
    draft = served.with_a_wrong_tap(run, wrong) if fault == "tap" else spoilt(run, wrong, fault)
    _, _, *arguments = exported(draft, tmp_path / "out")
    model = converted(runs.target, runs.folder / "target.gguf", "--no-mtp")
    theirs = []
    for prompt in served.prompts(run):
        with serving([binary, "-m", model, *arguments, *FP32, *DRAFT_FP32, *WHOLE_PROMPTS]) as url:
            server = Server(
                engines()["llama.cpp"], Client(url, ServerConfig()), tiny.GREEDY, max_new_tokens=served.LENGTH, seed=0
            )
            wave = server.serve([prompt])
        theirs.append((wave.outputs[0], wave.rounds, wave.counters.accepted))

    print("Without the first row:", [(c.steps, c.uncut) for c in served.expected(run, runs.target)])
    monkeypatch.setattr(Mtp, "start", with_llama_cpps_first_row)
    ours = [
        (c.output, c.steps, len(c.output) - 1 - c.steps if len(c.output) == served.LENGTH else c.uncut)
        for c in served.expected(run, runs.target)
    ]
    print([each[1:] for each in ours], [each[1:] for each in theirs])
    assert [each[0] for each in theirs] == [each[0] for each in ours]
    assert (theirs == ours) != bool(fault)


def in_vllm(runs, family, draft, dtype, folder):
    """Our counts and vLLM's, prompt by prompt, each with its output."""
    python = tool("VLLM_PYTHON")
    run = runs[family]
    served.draftsmith("export", f"draft={draft}", "format=native", f"run.dir={folder}", "eval.depths=[3]")
    _, _, model, *_, speculation = served.from_card(folder / "native", "vLLM")
    asked = json.dumps([model, dtype, json.loads(speculation), served.prompts(run), served.LENGTH])
    options = {"env": os.environ | QUIET | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, "text": True, "timeout": 300}
    output = subprocess.check_output([python, Path(__file__).with_name("vllm_side.py"), asked], **options)
    theirs = list(map(tuple, json.loads(re.search("COUNTS (.*)", output)[1])))
    ours = [(c.output, c.steps, c.uncut) for c in served.expected(run, runs.target)]
    print(
        [each[1:] for each in ours],
        [each[1:] for each in theirs],
        [a[0] == b[0] for a, b in zip(ours, theirs, strict=True)],
    )
    return ours, theirs


@pytest.fixture(scope="module")
def without_recurrence(tmp_path_factory):
    """On a CPU, vLLM runs recurrent layers in bf16 alone. The head is the same without them."""
    return served.Runs(tmp_path_factory.mktemp("plain"), "qwen3_5_text", 0.15, layer_types=["full_attention"] * 8)


@pytest.mark.parametrize("fault", [None, "norm", "order"])
def test_vllm_takes_our_rounds_with_the_head(without_recurrence, tmp_path, fault):
    draft = spoilt(without_recurrence["mtp"], tmp_path / "wrong", fault)
    ours, theirs = in_vllm(without_recurrence, "mtp", draft, "float32", tmp_path)
    assert [each[0] for each in theirs] == [each[0] for each in ours]
    assert (theirs == ours) != bool(fault)


@pytest.mark.parametrize("family", ["mtp", "eagle3"])
def test_on_the_hybrid_in_bf16_vllm_takes_our_rounds_wherever_rounding_keeps_the_reply(runs_on, tmp_path, family):
    runs = runs_on("qwen3_5_text")
    pairs = zip(*in_vllm(runs, family, runs[family], "bfloat16", tmp_path), strict=True)
    steps = [(ours[1], theirs[1]) for ours, theirs in pairs if ours[0] == theirs[0]]
    assert len(steps) >= 3
    assert all(ours == theirs for ours, theirs in steps)
