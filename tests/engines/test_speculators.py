"""SPECULATORS_PYTHON names the Python of an environment with speculators."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distill.batch import Batch, Document
from distill.drafters.loading import locate
from tests import served, tiny
from tests.engines.process import tool
from train.data.features import TargetFeatures

pytestmark = pytest.mark.engines
DOCUMENT = Document((1, 40, 50), tuple(range(60, 280, 11)))
ANCHORS = [3, 4, 9, 15]
LLAMA, QWEN = ({"model_type": kind, "num_hidden_layers": 1} for kind in ("llama", "qwen3"))
EAGLE = {"eagle_aux_hidden_state_layer_ids": [1, 2, 5], "draft_vocab_size": 100}
BLOCK = {"aux_hidden_state_layer_ids": [1, 4], "mask_token_id": 7, "draft_vocab_size": 288}
VARIANTS = ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"]
# Past a window, speculators' training mask is a few rows wider than the engines', which is ours.
MIXED = QWEN | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
MIXED |= {"sliding_window": 2048, "use_sliding_window": True}
WIDE = {"conv_kernel_size": 3, "conv_group_size": 4, "selector_top_k": 5}
THEIRS = {
    "plain": ("eagle3", LLAMA, EAGLE),
    **{name: ("eagle3", LLAMA, EAGLE | {name: True}) for name in VARIANTS},
    "window": ("eagle3", LLAMA | {"layer_types": ["sliding_attention"], "sliding_window": 2048}, EAGLE),
    "qwen3": ("eagle3", QWEN, EAGLE | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2, 3], "norm_output": True}),
    "dflash": ("dflash", QWEN | {"num_hidden_layers": 2}, BLOCK | {"block_size": 4}),
    "dflash-reduced": ("dflash", QWEN, BLOCK | {"block_size": 4, "draft_vocab_size": 100}),
    "dflash-causal": ("dflash", MIXED, BLOCK | {"block_size": 4}),
    "dflash-window": ("dflash", MIXED, BLOCK | {"block_size": 4, "sliding_window_non_causal": True}),
    "dflash2": ("dflash2", MIXED, BLOCK | {"block_size": 4, "selector_rank": 8, "selector_top_k": 5}),
    "dflash2-anchor": ("dflash2", QWEN, BLOCK | {"block_size": 3, "sample_from_anchor": True} | WIDE),
    "dspark-causal": ("dspark", MIXED, BLOCK | {"block_size": 3, "markov_rank": 8}),
    "dspark": ("dspark", QWEN, BLOCK | {"block_size": 3, "markov_rank": 8, "draft_vocab_size": 100}),
    "dspark-bonus": ("dspark", QWEN, BLOCK | {"block_size": 4, "markov_rank": 8, "sample_from_anchor": False}),
}
OURS = {"our-eagle3": [1, 3, 5], "our-dflash": [2, 4], "our-dflash2": [2, 4], "our-dspark": [2, 4]}


@pytest.fixture(scope="module")
def folder(runs, tmp_path_factory):
    python = tool("SPECULATORS_PYTHON")
    folder = tmp_path_factory.mktemp("their")
    target = tiny.load_target(runs.target)
    cases = []
    for name in (*THEIRS, *OURS):
        case = {"target": str(runs.target), "folder": str(folder / name / "speculators")}
        case |= {side: str(folder / f"{name}.{side}") for side in ("inputs", "outputs")}
        if name in OURS:
            case["family"] = name[4:]
            taps = OURS[name]
            served.draftsmith("export", f"draft={runs[name[4:]]}", "format=speculators", f"run.dir={folder / name}")
        else:
            case |= dict(zip(("family", "decoder", "options"), THEIRS[name], strict=True))
            taps = next(value for key, value in case["options"].items() if key.endswith("layer_ids"))
        inputs = {"tokens": torch.tensor(DOCUMENT.tokens), "anchors": torch.tensor(ANCHORS)}
        save_file(inputs | {"taps": TargetFeatures(target, tuple(taps))([DOCUMENT]).taps.contiguous()}, case["inputs"])
        cases.append(case)
    (folder / "cases.json").write_text(json.dumps(cases))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run(
        [python, Path(__file__).with_name("speculators_side.py"), folder / "cases.json"], check=True, env=environment
    )
    return folder


@pytest.mark.parametrize("name", [*THEIRS, *OURS])
@torch.no_grad()
def test_both_sides_give_equal_logits(runs, folder, name):
    target = tiny.load_target(runs.target)
    batch = Batch.pack([DOCUMENT], "cpu", [ANCHORS])
    family, pretrained = locate(str(runs[name[4:]] if name in OURS else folder / name / "speculators"))
    draft = family.load(pretrained, target)
    states = draft.unroll(batch, TargetFeatures(target, draft.feature_layers)([DOCUMENT]).taps, 3).states
    ours = draft.logits(states, batch.tokens[batch.chain(3)[0]])
    assert_close(ours, load_file(folder / f"{name}.outputs")["logits"], atol=2e-4, rtol=1e-4)
