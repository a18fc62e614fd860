"""Replies from a server, and its failures, against a mock on loopback."""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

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
            self.send(200, {}, {"data": [{"id": "served"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                mock.requests.append(body | {"at": time.monotonic(), "key": self.headers["Authorization"]})
                number, mock.open = len(mock.requests), mock.open + 1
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

    monkeypatch.setattr(client, "_BACKOFF", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.open, mock.most_open, mock.answer = [], 0, 0, lambda *_: completion()
        mock.handle_error = lambda *_: None
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def fetch(command, small_job, server, monkeypatch):
    def run(*overrides):
        found, url = [], f"server.url=http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setattr(prepare, "show_documents", lambda documents, _: found.extend(documents))
        command("prepare", *small_job, "replies.source=server", url, "server.concurrency=3", *overrides)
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
    answered, server.requests, server.answer = server.requests[:5], [], lambda *_: completion()
    tiny.write_rows("prompts.jsonl", random.Random(0).sample(tiny.read("prompts.jsonl"), 40))
    prompts = sorted(document.prompt for document in fetch())
    assert sorted(tuple(request["prompt"]) for request in answered + server.requests) == prompts
    assert len(prompts) == 12


@pytest.mark.parametrize("change", ["server.model=other", "sampling.temperature=1", "data.template_args.a=1"])
def test_other_settings_get_other_replies(fetch, server, change):
    for overrides in ([], ["server.timeout=9"], [change]):
        fetch(*overrides)
    assert len(server.requests) == 24


def test_refused_prompts_are_left_out_with_a_warning_also_on_a_rerun(fetch, server, caplog):
    server.answer = lambda number, _: completion() if number <= 3 else (400, {}, "too long")
    assert len(fetch("data.limit=24", "server.concurrency=1")) == len(fetch("data.limit=24")) == 3
    assert caplog.text.count("21 prompts got no reply") == 2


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
