"""features.mode=server against a real vLLM for a CPU, which VLLM_PYTHON names."""

import json
import shlex
from pathlib import Path

import pytest
from torch.testing import assert_close

from conf.compose import compose_config
from distill import Document
from distill.targets import Pretrained
from eval.inputs import Inputs
from tests import served, tiny
from tests.engines.process import serving, tool
from train.data.remote import RemoteTarget, server_command

pytestmark = pytest.mark.engines
SMALL = "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 8 --max-num-batched-tokens 512"


def test_its_features_are_ours_and_a_job_on_them_reaches_the_same_accept_length(runs, tmp_path, monkeypatch):
    python = tool("VLLM_PYTHON")
    local = runs["eagle3"]
    taps = (1, 3, 5)
    target = tiny.load_target(runs.target)
    *arguments, connector = shlex.split(server_command(Pretrained(str(runs.target)), [*taps, 6]))[2:]
    own = {"kv_connector": "CpuConnector", "kv_connector_module_path": "vllm_cpu_connector"}
    own["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "draftsmith-1-3-5-6")}
    arguments += [json.dumps(json.loads(connector) | own), *SMALL.split()]
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "launch"))
    monkeypatch.setattr(Pretrained, "load", None)
    with serving([python, "-m", "vllm.entrypoints.openai.api_server", "--model", *arguments]) as url:
        settings = [
            *runs.overrides("eagle3"),
            f"run.dir={tmp_path / 'run'}",
            "features.mode=server",
            f"server.url={url}",
        ]
        remote = RemoteTarget(Inputs(compose_config(settings), ends_only=True))
        for document in (Document((1, 70), (80, 90)), Document(tuple(range(3, 280)), tuple(range(67, 91)))):
            ours = target.features_of(target.new_cache(), document, taps)
            theirs = remote.features([document], taps)
            print([float((a - b).abs().max() / a.abs().max()) for a, b in zip(ours, theirs, strict=True)])
            assert_close(theirs, ours, atol=1e-3, rtol=1e-3)
        served.draftsmith("distill", *settings)
    lengths = [tiny.read(run / "report.json")["accept_length"] for run in (local, tmp_path / "run")]
    print(lengths)
    assert lengths[1] == pytest.approx(lengths[0], rel=0.03)
    assert not list(tmp_path.glob("draftsmith-*/*"))
