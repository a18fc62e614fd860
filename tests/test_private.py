"""No secret is stored or sent, and no copy of the prompts has more readers than their source."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import draftsmith
from conf.schema import ServerConfig
from distill import UserError, redacted, write_text
from distill.engines.client import Client
from distill.files import as_private_as
from tests import tiny

SECRETS = [
    "--api-key S3CRET",
    "--api_key=S3CRET",
    "--api-key S3CRET00001 S3CRET00002 --port 1",
    "--hf_token 'S3CRET two'",
    "-hft S3CRET",
    "--api-keys S3CRET,S3CRET",
    "--api-key -XS3CRET",
    "--api-key k1 longerS3CRET",
    """--extra '{"token":"S3CRET"}'""",
    "--admin-api-key S3CRET",
    "serve.args=[--api-key,S3CRET]",
    "env HF_TOKEN=S3CRET AWS_SECRET_ACCESS_KEY=S3CRET vllm",
    """--model-loader-extra-config '{"s3_secret_access_key":"S3CRET"}'""",
    "--header 'Authorization: Bearer S3CRET'",
    "non-default args: {'api_key': ['S3CRET'], 'port': 1}",
    "https://me:S3CRET@example.org/model",
    "https://example.org/a?X-Amz-Signature=S3CRET&b=1",
    "--anything hf_S3CRETaaaaaaaaaaaaaaaaaaaa",
    "--anything S3CRET-from-the-environment",
    ["--api-key", "S3CRET"],
    {"headers": {"X-Api-Key": "S3CRET"}},
]
HARMLESS = [
    "--max-num-batched-tokens 8192 --tokenizer a/b --ssl-keyfile a.pem --api-key-file keys --revision 0123abcd",
    """--reasoning-end-token </think> --ssl-key /etc/k.pem /data/secret=1/part.jsonl '{"secret":1}' --use-auth -t 2""",
    "env CUDA_VISIBLE_DEVICES=0 TOKENIZERS_PARALLELISM=false vllm serve runs/task-sk-learn-with-a-very-long-name",
    "eval.max_new_tokens=12 server.key_variable=MY_KEY. Put its key in $MY_KEY. Write key=value.",
    {"eos_token": "</s>", "key": "0a1b", "server.key_variable": "MY_KEY", "stop_tokens": [2]},
]


@pytest.mark.parametrize("value", SECRETS, ids=str)
def test_a_secret_is_hidden_however_it_is_written(value, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", "S3CRET-from-the-environment")
    hidden = redacted(value)
    assert "S3CRET" not in str(hidden)
    assert redacted(hidden) == hidden
    assert "S3CRET" not in str(UserError(f"It failed: {value}"))


@pytest.mark.parametrize("value", HARMLESS, ids=str)
def test_other_settings_stay_as_they_are(value):
    assert redacted(value) == value


@pytest.mark.slow
@pytest.mark.usefixtures("offline_wandb")
def test_no_file_and_no_output_of_a_sweep_or_its_export_holds_a_secret(command, small_job, capsys, caplog):
    secrets = ["serve.args=--api-key S3CRET --hf_token S3CRET", "serve.command=env HF_TOKEN=S3CRET vllm"]
    job = [*small_job, *secrets, "serve.engine=vllm", "drafter.taps=[1,2,3]", "run.dir=run"]
    command("distill", "--multirun", *job)
    command("distill", *job)
    command("export", "draft=run", "format=native", "run.dir=export")
    assert "This run is finished" in caplog.text
    assert "--api-key REDACTED" in Path("export/native/README.md").read_text()
    files = [path for path in Path().rglob("*") if path.is_file() and not path.is_symlink()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if b"S3CRET" in path.read_bytes()] == []
    assert "S3CRET" not in caplog.text + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("url", "variable", "base", "is_sent"),
    [
        ("http://localhost:8000/v1", None, None, False),
        ("https://example.org/v1", None, None, False),
        ("http://api.openai.com/v1", None, None, False),
        ("https://api.openai.com/v1", None, None, True),
        ("http://localhost:8000", None, "http://localhost:8000/v1", True),
        ("http://localhost:8000/v1", "OPENAI_API_KEY", None, True),
    ],
)
def test_openais_key_goes_only_where_the_user_has_sent_it(monkeypatch, url, variable, base, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    monkeypatch.setenv("OPENAI_BASE_URL", base or "")
    client = Client(url, ServerConfig(key_variable=variable))  # Creating it opens no connection.
    assert client.quote("mine") == ("'<key>'" if is_sent else "'mine'")


@contextmanager
def prompts_with_modes(folder, file, umask):
    """Yield a file of prompts with these permissions, outside pytest's own folders, which others may not enter."""
    before = os.umask(umask)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as place:
            path = tiny.write_prompts(Path(place, "log.jsonl"), 40)
            path.chmod(file)
            Path(place).chmod(folder)
            yield path
    finally:
        os.umask(before)


def modes(*patterns):
    return {stat.S_IMODE(path.stat().st_mode) for pattern in patterns for path in Path().glob(pattern)}


@pytest.mark.parametrize(
    ("folder", "file", "copy"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600)],
)
def test_a_new_file_is_as_private_as_its_source_unless_it_is_a_model(tmp_path, monkeypatch, folder, file, copy):
    monkeypatch.chdir(tmp_path)
    with prompts_with_modes(folder, file, umask=0o022) as source, as_private_as([source]):
        write_text(Path("copy"), "a prompt")
        write_text(Path("model"), "a card", is_model=True)
    assert modes("copy") == {copy}
    assert modes("model") == {0o644}


def test_copies_of_private_prompts_are_private_and_the_draft_follows_the_umask(command, small_job):
    with prompts_with_modes(0o755, 0o600, umask=0o027) as source:
        command("distill", *small_job, f"data.path={source}", "run.dir=run")
        command("export", "draft=run", "format=native", "run.dir=export")
    private = "run/prompts.json", "run/samples.jsonl", "run/corpus.*", "run/report.*", "runs/cache/*/*/*", "**/*.npy"
    assert modes(*private) == {0o600}
    public = "run/settings.json", "run/best/*.*json", "run/best/*.md", "**/model.safetensors", "export/native/*.md"
    assert modes(*public) == {0o640}
    assert modes("run", "run/best", "export/native") == {0o750}
    draftsmith.evaluate("draft=run", "run.dir=again")
    assert modes("again/samples.jsonl") == {0o600}


def test_every_file_is_as_readable_as_the_umask_says_if_the_prompts_are_public(command, small_job):
    with prompts_with_modes(0o755, 0o644, umask=0o027) as source:
        command("distill", *small_job, f"data.path={source}", "run.dir=run")
        command("export", "draft=run", "format=speculators", "run.dir=export")
    paths = [path for folder in ("run", "runs", "export") for path in Path(folder).rglob("[!.]*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o640}
