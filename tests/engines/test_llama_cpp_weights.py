"""llama.cpp takes our rounds with drafts that have their own tables, or a YaRN that it has no settings for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from distill.drafters.tables import EMBEDDING, HEAD, MASK, MASK_FILE
from tests import served, tiny
from tests.engines.process import tool
from tests.engines.test_llama_cpp import agrees

pytestmark = pytest.mark.engines
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 32}


def copy_of(run, folder):
    shutil.copytree(run, folder)
    (folder / "report.json").unlink()  # Beside it, changed weights look damaged.
    return folder / "best"


def require_our_rounds(runs, run, changed, tmp_path):
    assert served.expected(changed, runs.target) != served.expected(run, runs.target)
    assert agrees(tool("LLAMA_SERVER_HEADS"), changed, run, runs.target, tmp_path, counted=changed)


@pytest.mark.parametrize("family", ["eagle3", "dflash"])
@pytest.mark.parametrize("settings", [{}, {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.05}], ids=str)
def test_with_yarn(runs, tmp_path, family, settings):
    path = copy_of(runs[family], tmp_path / "run") / "config.json"
    rope = YARN | settings | {"attention_factor": 1.6}
    path.write_text(json.dumps(tiny.read(path) | {"rope_parameters": rope, "rope_scaling": rope}))
    require_our_rounds(runs, runs[family], tmp_path / "run", tmp_path)


@pytest.mark.parametrize("table", [EMBEDDING, HEAD, MASK])
def test_with_a_table_of_its_own(runs, tmp_path, table):
    draft = copy_of(runs["dflash"], tmp_path / "run")
    weights = load_file(runs.target / "model.safetensors")
    original = weights["lm_head.weight" if table == HEAD else "model.embed_tokens.weight"]
    torch.manual_seed(0)
    own = original * (1 + torch.randn_like(original))
    if table == MASK:
        token = tiny.read(draft / "config.json")["mask_token_id"]
        torch.save({"mask_token_id": token, "embedding": 3 * own[token]}, draft / MASK_FILE)
    else:
        tensors = {name: tensor.clone() for name, tensor in load_file(draft / "model.safetensors").items()}
        save_file(tensors | {f"{table}.weight": own}, draft / "model.safetensors")
    require_our_rounds(runs, runs["dflash"], tmp_path / "run", tmp_path)
