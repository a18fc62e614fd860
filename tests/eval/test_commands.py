"""The commands of serve.launch follow the draft's files and the user's flags."""

import json
import sys

import pytest
from safetensors.torch import load_file

from conf.schema import ServeConfig
from distill import UserError
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines.launch import Speculation
from eval.served.commands import PLAIN, Commands, Setting
from tests import exports


def prepared(engine, draft, target, folder, **keys):
    serve = ServeConfig(engine=engine, launch=True, command=sys.executable, **keys)
    commands = Commands(serve, target.pretrained, folder)
    commands.size_servers([commands.traits(str(draft))], 32)
    return commands


def test_a_draft_of_ours_that_the_engine_would_misread_is_exported(target, tmp_path, monkeypatch):
    monkeypatch.setattr("eval.served.commands.origin_of", lambda name: {"fingerprint": "ours"})
    draft = exports.as_first_saved(exports.save(tmp_path / "draft", target, Eagle3Recipe()))
    words = prepared("vllm", draft, target, tmp_path).command(Setting(str(draft), Speculation(3)))
    assert "d2t" not in load_file(f"{json.loads(words[-1])['model']}/model.safetensors")


def test_both_of_sglangs_servers_get_the_limit_on_the_pool(target, tmp_path):
    draft = exports.save(tmp_path / "draft", target, Eagle3Recipe())
    commands = prepared("sglang", draft, target, tmp_path)
    assert all("--max-total-tokens" in commands.command(each) for each in (PLAIN, Setting(str(draft), Speculation(3))))


def test_a_saved_draft_is_checked_against_the_devices(target, tmp_path):
    draft = exports.save(tmp_path / "draft", target, Eagle3Recipe(heads=2))
    with pytest.raises(UserError, match="on 4 devices"):
        prepared("vllm", draft, target, tmp_path, args="-tp 4").require_servable(str(draft), 3)


def test_a_dry_run_is_checked_against_the_devices_and_sizes_the_server_of_states(command, small_job, caplog):
    with pytest.raises(SystemExit, match="on 4 devices"):
        command("distill", *small_job, "dry_run=true", "drafter.heads=2", "serve.engine=vllm", "serve.args=-tp 4")
    command("distill", *small_job, "dry_run=true", "features.mode=server", "server.url=http://127.0.0.1:9")
    assert "--max-model-len" in caplog.text
