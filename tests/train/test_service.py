"""A cycle puts its draft into a stand-in for the user's server, and goes by that server's counters."""

import base64
import pickle
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from distill import UserError
from tests import stand_in
from tests.live import Logs
from train.live.service import Watched, shortfall

PREFIXES = {"vllm": "vllm", "llama.cpp": "llamacpp", "sglang": "sglang"}


class Busy:
    """A server with traffic of its own. Its accept length is `first` until it is given a draft, and then `later`."""

    def __init__(self, engine, first, later, rounds=1000):
        self.prefix = PREFIXES[engine]
        self.lengths = first, later
        self.rounds = rounds
        self.steps = self.accepted = 0
        self.posts = []

    def get(self, path):
        if path != "/metrics":
            return {"endpoint_metrics": True, "tp_size": 2, "speculative_num_draft_tokens": 4}
        self.steps += self.rounds
        self.accepted += round(self.rounds * (self.lengths[bool(self.posts) or Path("restarts").exists()] - 1))
        counts = {
            "generation_tokens": self.steps + self.accepted + 7,
            "num_requests": 7,
            "spec_verify_calls": self.steps,
        }
        counts |= {"spec_decode_num_drafts": self.steps, "spec_decode_num_accepted_tokens": self.accepted}
        counts["spec_decode_num_draft_tokens"] = 3 * self.steps
        return "".join(f"{self.prefix}:{name}_total {count}\n" for name, count in counts.items())

    def post(self, path, body):
        self.posts.append((path, body))
        return {}

    @contextmanager
    def running(self, engine):
        with stand_in.http_server(self) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield f"serve.engine={engine}", f"refresh.server=http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


@pytest.fixture
def logs(first_day, tmp_path, monkeypatch):
    """Logs whose next cycle promotes its draft."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train.live.service.POLL_SECONDS", 0.01)
    logs = first_day(tmp_path)
    logs.add(50, model="other")
    return logs


def restart(logs, code=0):
    """The override for a command that notes which draft is current each time that it runs."""
    script = Path("restart it.py").absolute()
    current = f"pathlib.Path({str(logs.live / 'current')!r}).resolve().parent.name"
    script.write_text(f"import pathlib, sys\nprint({current}, file=open('restarts', 'a'))\nsys.exit({code})")
    return f"refresh.restart=['{sys.executable}','{script}']"


@pytest.mark.parametrize(("later", "action", "loaded"), [(3.0, "promoted", [2]), (1.05, "rolled_back", [2, 1])])
def test_vllm_takes_the_draft_in_place_and_its_counters_decide(logs, later, action, loaded):
    server = Busy("vllm", 1.5, later)
    with server.running("vllm") as keys:
        cycle = logs.refresh(*keys, restart(logs))

    folders = [body["args"][0] for path, body in server.posts if path == "/collective_rpc"]
    assert (cycle["action"], cycle["served_accept_length"], logs.in_service) == (action, later, loaded[-1])
    assert folders == [str(logs.live / f"cycles/{number:04}/best") for number in loaded]
    assert {path for path, _ in server.posts} == {"/collective_rpc", "/reset_prefix_cache"}
    assert not Path("restarts").exists()


def test_a_stand_in_for_sglang_gets_the_drafts_own_tensors_while_it_is_paused(logs):
    server = Busy("sglang", 1.5, 3.0)
    with server.running("sglang") as keys:
        cycle = logs.refresh(*keys)

    steps = ["pause_generation", "begin_weight_update", "update_weights_from_tensor", "end_weight_update"]
    assert [path[1:] for path, _ in server.posts] == [*steps, "continue_generation"]
    body = server.posts[2][1]
    first, second = (dict(pickle.loads(base64.b64decode(blob))) for blob in body["serialized_named_tensors"])
    saved = load_file(logs.live / "current/model.safetensors")
    assert (body["selector"], saved.keys() - first.keys()) == ("draft", {"embed_tokens.weight", "d2t", "t2d"})
    assert all(torch.equal(second[name], saved[name]) for name in first)
    assert cycle["served_accept_length"] == 3.0


@pytest.mark.parametrize(("code", "later", "restarts"), [(0, 3.0, ["0002"]), (0, 1.0, ["0002", "0001"])])
def test_llama_cpp_is_restarted_on_a_gguf_in_current(logs, command, code, later, restarts):
    server = Busy("llama.cpp", 1.5, later)
    with server.running("llama.cpp") as keys:
        try:
            command("refresh", *logs.overrides, *keys, restart(logs, code))
        except SystemExit as ended:
            code = ended.code

    assert (Path("restarts").read_text().split(), server.posts) == (restarts, [])
    assert code == (4 if len(restarts) == 2 else 0)
    assert (logs.live / "current/draft.gguf").exists()


def test_a_restart_that_fails_leaves_the_earlier_draft_current_and_fails_the_cycle(logs):
    with pytest.raises(UserError, match="exited with code 3"):
        logs.refresh(restart(logs, 3))
    assert (logs.actions[-1], logs.in_service) == ("rolled_back", 1)


def test_a_script_that_cannot_run_is_rolled_back_and_its_words_are_not_stored(logs):
    Path("script").write_text("no interpreter is named")
    Path("script").chmod(0o755)
    with pytest.raises(UserError, match="cannot be run"):
        logs.refresh("refresh.restart=./script -u admin:hunter2")
    assert (logs.actions[-1], logs.in_service) == ("rolled_back", 1)
    assert not [path for path in logs.live.rglob("*.*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_server_with_no_traffic_keeps_the_new_draft_unconfirmed(logs):
    with Busy("vllm", 1, 1, rounds=0).running("vllm") as keys:
        cycle = logs.refresh(*keys, "refresh.watch_minutes=0.001")
    assert (cycle["action"], cycle["served_accept_length"]) == ("promoted", None)
    assert "too few rounds" in cycle["reason"]


@pytest.mark.parametrize(
    ("override", "message"),
    [("serve.engine=null", "needs serve.engine"), ("serve.engine=llama.cpp", "refresh.restart")],
)
def test_a_server_that_no_draft_could_reach_is_refused_before_the_training(logs, override, message):
    with Busy("vllm", 1, 1).running("vllm") as keys, pytest.raises(UserError, match=message):
        logs.refresh(*keys, override)
    assert logs.actions == ["promoted"]


@pytest.mark.parametrize(
    ("now", "depth", "earlier", "is_short"),
    [(2.8, 3, None, False), (1.9, 3, None, True), (1.7, 1, None, False), (1.9, 3, 1.5, False), (2.8, 3, 3.5, True)],
)
def test_a_draft_is_held_against_its_test_at_the_servers_depth_and_against_the_one_before(
    now, depth, earlier, is_short
):
    found = shortfall(Watched(now, depth), earlier and Watched(earlier, depth), by_depth=[1.8, 2.5, 3.0])
    assert bool(found) == is_short


def test_a_block_drafter_is_never_swapped_in_place(runs, tmp_path):
    with Busy("vllm", 1, 1).running("vllm") as keys, pytest.raises(UserError, match="cannot take this kind"):
        Logs(runs, tmp_path, "dflash_small", adapters=False).refresh(*keys)
