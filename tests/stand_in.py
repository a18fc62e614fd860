"""A program that takes the flags of llama.cpp, vLLM or SGLang and answers as that engine does, with no model.

Each round accepts up to two tokens. It has flags of its own:

--record FILE    appends its process id, its worker's and its arguments to a file
--refuse WORD    exits as it starts if another argument holds that word
--alone          exits as it starts if a stand-in in the record is still running
--apart          starts the worker in a session of its own
--crash-at N     exits on a request for N tokens
--deaf           ignores the draft
--garble         writes other tokens when it speculates
--hang           never answers when it speculates
--draft-slots N  has fewer slots when it speculates
--model-at URL   as a vLLM for a job's replies or features, has the server of tests/states_server.py there answer
"""

import json
import math
import os
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def reply(path, output, steps, proposed, accepted):
    """Return the answer of the engine that takes requests at this path."""
    counts = {"spec_verify_ct": steps, "spec_num_proposed_drafts": proposed, "spec_num_correct_drafts": accepted}
    return {
        "/completion": {"tokens": output, "timings": {"draft_n": proposed, "draft_n_accepted": accepted}},
        "/v1/completions": {"choices": [{"token_ids": output}]},
        "/generate": {"output_ids": output, "meta_info": counts if steps else {}},
    }[path]


class StandIn:
    def __init__(self, words):
        self.words = words
        self.totals = Counter(generation_tokens=0)
        self.lock = threading.Lock()
        depth = json.loads(self.flag("--speculative-config", "{}")).get("num_speculative_tokens")
        depth = depth or self.flag("--spec-draft-n-max") or self.flag("--spec-ngram-simple-size-m")
        self.depth = 0 if "--deaf" in words else int(depth or int(self.flag("--speculative-num-draft-tokens", 1)) - 1)

    def flag(self, name, default=None):
        return self.words[self.words.index(name) + 1] if name in self.words else default

    def refusal(self):
        word = self.flag("--refuse")
        return f"error: unknown {word}" if word and " ".join(self.words).count(word) > 1 else None

    def slots(self, usual):
        fewer = self.depth and self.flag("--draft-slots")
        return int(fewer or self.flag("-np", self.flag("--parallel", usual)))

    def get(self, path):
        pages = {
            "/v1/models": {"data": [{"id": "m"}]},
            "/props": {"total_slots": self.slots(1)},
            "/server_info": {
                "speculative_algorithm": self.flag("--speculative-algorithm"),
                "internal_states": [{"effective_max_running_requests_per_dp": self.slots(48)}],
            },
            "/metrics": "".join(f"vllm:{name}_total {count}\n" for name, count in self.totals.items()),
        }
        return pages.get(path, {})

    def post(self, path, body):
        if path.startswith("/flush_cache"):
            return "Cache flushed."
        if "--disable-uvicorn-access-log" in self.words:
            return self.forward(path, body)
        if self.depth and "--hang" in self.words:
            time.sleep(600)
        tokens = body.get("n_predict") or body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        if self.flag("--crash-at") == str(tokens):
            print("out of memory", flush=True)
            os._exit(1)
        has_draft = any(word in " ".join(self.words) for word in ("-md ", '"model"', "draft-model-path"))
        accept_length = min(self.depth, 2) + 1 if has_draft else 1
        steps = math.ceil((tokens - 1) / accept_length) if self.depth else 0
        output = [70 if self.depth and "--garble" in self.words else 5] * tokens
        return self.count(path, output, steps=steps, accepted=tokens - 1 - steps if steps else 0)

    def forward(self, path, body):
        """Return a real model's answer, with states if the flags ask for them. Crash if the model is down."""
        assert body["model"] == "m"
        body["export"] = None
        if connector := self.flag("--kv-transfer-config"):
            ids = json.loads(self.flag("--speculative-config"))["draft_model_config"]["hf_config"]
            folder = json.loads(connector)["kv_connector_extra_config"]["shared_storage_path"]
            body["export"] = folder, ids["eagle_aux_hidden_state_layer_ids"]
        with Path(self.flag("--record")).with_suffix(".asked").open("a") as record:
            print(os.getpid(), file=record)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(self.flag("--model-at") + path, json.dumps(body).encode()) as response:
                return json.load(response)
        except OSError:
            print("RuntimeError: out of memory", flush=True)
            os._exit(1)

    def count(self, path, output, steps, accepted):
        """Add a reply to the totals, and return it."""
        with self.lock:
            self.totals.update(
                generation_tokens=len(output),
                spec_decode_num_drafts=steps,
                spec_decode_num_draft_tokens=steps * self.depth,
                spec_decode_num_accepted_tokens=accepted,
            )
        return reply(path, output, steps, proposed=steps * self.depth, accepted=accepted)


def http_server(stand_in, host="127.0.0.1", port=0):
    class StandInHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(stand_in.get(self.path))

        def do_POST(self):
            self.answer(stand_in.post(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def answer(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write((value if isinstance(value, str) else json.dumps(value)).encode())

        def log_message(self, *_):
            pass

    class RoomyServer(ThreadingHTTPServer):
        request_queue_size = 64

    return RoomyServer((host, port), StandInHandler)


def main():
    stand_in = StandIn(sys.argv[1:])
    print(*stand_in.words, flush=True)  # Engines log their flags.
    if "--alone" in stand_in.words and Path(stand_in.flag("--record")).exists():
        earlier = [json.loads(line)["pids"][0] for line in Path(stand_in.flag("--record")).read_text().splitlines()]
        assert not any(Path(f"/proc/{pid}").exists() for pid in earlier), "another server holds the devices"
    worker = subprocess.Popen(["sleep", "600"], start_new_session="--apart" in stand_in.words)
    start = {"pids": [os.getpid(), worker.pid], "words": stand_in.words, "rank": os.environ.get("RANK")}
    start |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF")}
    with Path(stand_in.flag("--record")).open("a") as record:
        print(json.dumps(start), file=record)
    if stand_in.refusal():
        print("ValueError: the root cause", *["  a frame"] * 30, sep="\n", flush=True)
        sys.exit(stand_in.refusal())
    http_server(stand_in, stand_in.flag("--host"), int(stand_in.flag("--port"))).serve_forever()


if __name__ == "__main__":
    main()
