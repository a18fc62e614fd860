"""Replies from a server, and its failures, against a mock on loopback."""

import json
import random
import shutil
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import draftsmith
from conf.schema import ServerConfig
from distill import UserError
from distill.engines import client
from tests import tiny
from train import prepare

KEY = "sk-not-a-real-key"


def completion(finish="stop", **choice):
    return 200, {}, {"choices": [{"text": " w5 w6", "finish_reason": finish} | choice]}


@pytest.fixture
def server(monkeypatch):
    """`server.answer(number, body)` gives the status, headers and body of each POST."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {}, {"data": [{"id": "served", "owned_by": vars(mock).get("owner")}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                mock.requests.append(body | {"at": time.monotonic(), "key": self.headers["Authorization"]})
                number = len(mock.requests)
                mock.open = mock.open + 1
                mock.most_open = max(mock.most_open, mock.open)
            answer = mock.answer(number, body)
            with lock:
                mock.open -= 1
            self.send(*answer)

        def send(self, status, headers, body):
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(client, "BACKOFF", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests = []
        mock.open = 0
        mock.most_open = 0
        mock.answer = lambda *_: completion()
        mock.handle_error = lambda *_: None
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def fetch(command, small_job, server, monkeypatch):
    def run(*overrides):
        found = []
        url = f"server.url=http://127.0.0.1:{server.server_port}/v1"
        key = "server.key_variable=OPENAI_API_KEY"
        monkeypatch.setattr(prepare, "show_documents", lambda documents, _: found.extend(documents))
        command("prepare", *small_job, "replies.source=server", url, "server.concurrency=3", key, *overrides)
        return found

    return run


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (completion(), (5, 6, 2)),
        (completion("length"), (5, 6)),
        (completion(token_ids=[7, 8, 2]), (7, 8, 2)),
        (completion(logprobs={"content": [{"id": 7}, {"id": 8}]}), (7, 8, 2)),
    ],
)
def test_a_reply_takes_the_servers_ids_and_an_end_token_only_if_it_ended(fetch, server, answer, reply):
    server.answer = lambda *_: answer
    documents = fetch("sampling.temperature=0.7")
    assert {document.reply for document in documents} == {reply}
    assert sorted(tuple(request["prompt"]) for request in server.requests) == sorted(d.prompt for d in documents)
    asked = {"model": "served", "temperature": 0.7, "top_k": -1, "min_p": 0, "max_tokens": 12, "key": f"Bearer {KEY}"}
    assert asked.items() <= server.requests[0].items()


@pytest.mark.parametrize(("finish", "reply"), [("stop", (5, 6, 2)), ("length", (5, 6))])
def test_the_chat_api_gets_messages_and_its_other_template_is_noticed(fetch, server, caplog, finish, reply):
    choice = {"message": {"content": "w5 w6"}, "finish_reason": finish}
    server.answer = lambda *_: (200, {}, {"choices": [choice], "usage": {"prompt_tokens": 99}})
    assert {document.reply for document in fetch("server.api=chat", "server.extra.top_k=null")} == {reply}
    assert server.requests[0]["messages"][0]["role"] == "user"
    assert "top_k" not in server.requests[0]
    assert "template or tokenizer differs" in caplog.text


def test_no_more_requests_are_open_than_allowed(fetch, server):
    server.answer = lambda *_: time.sleep(0.05) or completion()
    fetch()
    assert server.most_open == 3


def test_passing_faults_are_retried_and_retry_after_is_honoured(fetch, server):
    faults = {1: (429, {"Retry-After": 1.01}, {}), 2: (503, {}, {}), 3: (200, {"Content-Length": 999}, {})}
    server.answer = lambda number, _: faults.get(number) or time.sleep(0.6 * (number == 4)) or completion()
    assert len(fetch("server.concurrency=1", "server.timeout=0.3")) == 12
    assert len(server.requests) >= 16
    assert server.requests[1]["at"] - server.requests[0]["at"] >= 1


def test_a_rerun_on_shuffled_input_leaves_no_gap_and_no_repeat(fetch, server):
    server.answer = lambda number, _: completion() if number <= 5 else (500, {}, {})
    with pytest.raises(SystemExit, match="answered 500"):
        fetch("server.concurrency=1", "server.retries=0")
    time.sleep(0.1)
    answered = server.requests[:5]
    server.requests = []
    server.answer = lambda *_: completion()
    tiny.write_rows("prompts.jsonl", random.Random(0).sample(tiny.read("prompts.jsonl"), 40))
    prompts = sorted(document.prompt for document in fetch())
    assert sorted(tuple(request["prompt"]) for request in answered + server.requests) == prompts
    assert len(prompts) == 12


@pytest.mark.parametrize("change", ["server.model=other", "sampling.temperature=1", "data.template_args.a=1"])
def test_other_settings_get_other_replies(fetch, server, change):
    for overrides in ([], ["server.timeout=9"], [change]):
        fetch(*overrides)
    assert len(server.requests) == 24


def test_too_many_refusals_stop_the_job_and_a_repeat_fetches_what_is_missing(fetch, server):
    server.answer = lambda number, _: completion() if number <= 3 else (400, {}, "no budget")
    with pytest.raises(SystemExit, match=r"13 of 24 prompts got no usable reply.*no budget"):
        fetch("data.limit=24", "server.concurrency=1")
    time.sleep(0.1)
    server.requests = []
    server.answer = lambda *_: completion()
    assert (len(fetch("data.limit=24")), len(server.requests)) == (24, 21)


def test_the_key_is_not_sent_unless_its_variable_is_named(fetch, server):
    fetch("server.key_variable=null")
    assert {request["key"] for request in server.requests} == {None}


def test_llama_cpp_is_asked_to_sample_in_our_order(fetch, server):
    server.owner = "llamacpp"
    fetch("sampling.temperature=0.7")
    assert (server.requests[0]["samplers"][0], server.requests[0]["repeat_penalty"]) == ("temperature", 1)


def test_missing_replies_are_a_finding_and_nonsense_is_not_kept(command, small_job, server):
    sure = tiny.save_sure_model(Path("sure"))
    url = f"server.url=http://127.0.0.1:{server.server_port}/v1"
    job = [*small_job, f"target.model={sure}", "replies.source=server", url, "server.concurrency=1", "run.dir=run"]
    server.answer = lambda *_: completion("length", token_ids=[0] * 12)
    with pytest.raises(draftsmith.UserError, match=r"little better than random\. Check server\.url"):
        draftsmith.distill(*job)

    def mended(number, body):
        return (
            (400, {}, "") if number == 14 else completion("length", token_ids=tiny.generate(sure, body["prompt"], 12))
        )

    server.answer = mended
    assert draftsmith.distill(*job)["warnings"] == [
        "The server gave no usable reply to 1 training prompts; data.json says why."
    ]


def test_ids_that_miss_a_token_are_not_trusted(fetch, server):
    server.answer = lambda *_: (200, {}, completion(token_ids=[7, 2])[2] | {"usage": {"completion_tokens": 3}})
    assert {document.reply for document in fetch()} == {(5, 6, 2)}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, {}, f"{KEY} is wrong"), r"401: .*<key> is wrong.*\$OPENAI_API_KEY"),
        ((400, {}, "unknown field"), "Every request is refused.*unknown field"),
        ((307, {"Location": "/elsewhere"}, ""), "answered 307"),
        ((200, {}, {"hello": 1}), "does not answer as an OpenAI server"),
        (completion(token_ids=[64]), "not the target's"),
    ],
)
def test_a_lasting_fault_stops_with_the_cause_and_never_shows_the_key(fetch, server, caplog, answer, cause):
    server.answer = lambda *_: answer
    with pytest.raises(SystemExit, match=cause) as stop:
        fetch("data.limit=24")
    stored = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert KEY not in stop.value.code + caplog.text + str(stored)


def test_a_server_that_is_down_is_named(fetch, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(SystemExit, match="Is the server up"):
        fetch()


BAD = {
    "empty": [completion(text=""), completion(text=" \n"), completion(token_ids=[2])],
    "malformed": [
        (200, {}, {"error": {"message": "busy"}}),
        (200, {}, {"choices": []}),
        completion(text=None),
        (200, {}, 1),
    ],
    "too long": [completion(token_ids=[5] * 14), completion(text=" w5" * 40), completion(pad="a" * (1 << 21))],
}


@pytest.mark.parametrize(("kind", "answer"), [(kind, answer) for kind, answers in BAD.items() for answer in answers])
def test_a_bad_reply_is_retried_counted_and_never_cached(fetch, server, kind, answer):
    # The first prompt's second try succeeds; the second prompt fails both of its tries.
    server.answer = lambda number, _: answer if number in (1, 3, 4) else completion()
    assert len(fetch("server.concurrency=1", "server.retries=1", "run.dir=run")) == 11
    assert tiny.read("run/data.json")["server"] == {"retried": {kind: 2}, "left_out": {kind: 1}}
    assert [document.reply for document in fetch("run.dir=run")] == [(5, 6, 2)] * 12
    assert len(server.requests) == 15


def test_too_many_bad_replies_stop_the_run(fetch, server):
    server.answer = lambda number, _: completion() if number == 1 else completion(text="")
    with pytest.raises(SystemExit, match="7 of 12 prompts got no usable reply"):
        fetch("server.concurrency=1", "server.retries=0", "run.dir=run")
    assert tiny.read("run/data.json")["server"]["left_out"] == {"empty": 7}


def test_a_long_retry_after_is_cut_short_and_shown(fetch, server, monkeypatch, caplog):
    monkeypatch.setattr(client, "LONGEST_PAUSE", 0.1)
    server.answer = lambda number, _: (429, {"Retry-After": 3600}, {}) if number == 1 else completion()
    assert len(fetch()) == 12
    assert "Retrying in 0.1 s (1 of 6)" in caplog.text


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b"HTTP/1.1 200 OK\r\nServer: "])
def test_an_answer_that_drips_is_shown_and_then_given_up(monkeypatch, caplog, start):
    def drip():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(start)
            while not done.wait(0.02):
                connection.sendall(b"a")

    monkeypatch.setattr(client, "QUIET_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = threading.Event()
        threading.Thread(target=drip, daemon=True).start()
        slow = client.Client(f"http://127.0.0.1:{listener.getsockname()[1]}", ServerConfig(timeout=0.5, retries=0))
        with pytest.raises(UserError, match=r"raise server\.timeout"):
            slow.json("/v1/models")
        done.set()
    assert "that server.timeout allows" in caplog.text


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_servers_reply_continues_a_prefill(fetch, server, api):
    start = {"role": "assistant", "content": "w8 w9"}
    asked = ([{"role": "user", "content": row["prompt"]}, start] for row in tiny.read("prompts.jsonl"))
    tiny.write_rows("begun.jsonl", [{"messages": messages, "continue_final_message": True} for messages in asked])
    server.answer = lambda *_: completion(message={"content": " w5 w6"})
    document, *_ = fetch(f"server.api={api}", "data.path=begun.jsonl")
    assert document.prompt[-2:] == (8, 9)
    assert document.reply == (5, 6, 2)
    if api == "chat":
        assert server.requests[0]["messages"][-1] == start
        assert server.requests[0]["continue_final_message"] is True
        assert server.requests[0]["add_generation_prompt"] is False


def test_requests_switch_penalties_off_and_ask_for_no_parsing_of_calls(fetch, server):
    tiny.write_rows("tools.jsonl", [row | {"tools": [{"name": "f"}]} for row in tiny.read("prompts.jsonl")])
    server.answer = lambda *_: (200, {}, {"choices": [{"message": {"content": "w5 w6"}, "finish_reason": "stop"}]})
    fetch("server.api=chat", "data.path=tools.jsonl")
    asked = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "tool_choice": "none"}
    assert asked.items() <= server.requests[0].items()


@pytest.mark.parametrize(("penalty", "again"), [(1.0, 1), (1.2, 12)])
def test_replies_cached_by_the_release_stay_unless_they_are_wrong(fetch, server, model, monkeypatch, penalty, again):
    shutil.copytree(model, "target")
    Path("target/generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": penalty}))
    with monkeypatch.context() as earlier:
        earlier.setattr("train.data.reply_server.NO_PENALTIES", {})
        earlier.setattr("train.data.reply_server.ServerWriter.is_usable", lambda *_: True)
        server.answer = lambda number, _: completion(text="" if number == 1 else " w5 w6")
        fetch("target.model=target")
    assert len(fetch("target.model=target")) == 12
    assert len(server.requests) == 12 + again
