"""A program that takes the flags of llama.cpp, vLLM or SGLang and answers as that engine does, with no model.

Each round accepts up to two tokens. `--record FILE` appends its process id, its worker's and its arguments to a file,
and `--refuse WORD` makes it exit if any argument holds that word. `--deaf` ignores the draft.
`--garble` writes other tokens when it speculates. With a draft,
`--hang` never answers, and `--draft-slots N` has fewer slots. `--apart` starts the worker in a session of its own.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORDS = sys.argv[1:]
TOTALS = Counter(generation_tokens=0)
LOCK = threading.Lock()


def flag(name, default=None):
    return WORDS[WORDS.index(name) + 1] if name in WORDS else default


def depth():
    asked = json.loads(flag("--speculative-config", "{}")).get("num_speculative_tokens")
    asked = asked or flag("--spec-draft-n-max") or flag("--spec-ngram-simple-size-m")
    return 0 if "--deaf" in WORDS else int(asked or int(flag("--speculative-num-draft-tokens", 1)) - 1)


def slots(usual=1):
    return int((depth() and flag("--draft-slots")) or flag("-np", flag("--parallel", usual)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {
            "/v1/models": {"data": [{"id": "m"}]},
            "/props": {"total_slots": slots()},
            "/server_info": {
                "speculative_algorithm": flag("--speculative-algorithm"),
                "internal_states": [{"effective_max_running_requests_per_dp": slots(48)}],
            },
            "/metrics": "".join(f"vllm:{name}_total {count}\n" for name, count in TOTALS.items()),
        }
        self.answer(pages.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/flush_cache"):
            self.answer("Cache flushed.")
            return
        if depth() and "--hang" in WORDS:
            time.sleep(600)
        tokens = body.get("n_predict") or body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        if flag("--crash-at") == str(tokens):
            print("out of memory", flush=True)
            os._exit(1)
        has_draft = any(word in " ".join(WORDS) for word in ("-md ", '"model"', "draft-model-path"))
        output = [70 if depth() and "--garble" in WORDS else 5] * tokens
        steps = -((1 - tokens) // (min(depth(), 2 * has_draft) + 1)) if depth() else 0
        counts = steps, steps * depth(), tokens - 1 - steps if steps else 0
        with LOCK:
            names = (f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens"))
            TOTALS.update(dict(zip(names, counts, strict=True)), generation_tokens=tokens)
        names = "spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts"
        replies = {
            "/completion": {"tokens": output, "timings": {"draft_n": counts[1], "draft_n_accepted": counts[2]}},
            "/v1/completions": {"choices": [{"token_ids": output}]},
            "/generate": {"output_ids": output, "meta_info": dict(zip(names, counts, strict=True))},
        }
        self.answer(replies[self.path])

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write((value if isinstance(value, str) else json.dumps(value)).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    print(*WORDS, flush=True)  # Engines log their flags.
    worker = subprocess.Popen(["sleep", "600"], start_new_session="--apart" in WORDS)
    with Path(flag("--record")).open("a") as record:
        print(
            json.dumps({"pids": [os.getpid(), worker.pid], "words": WORDS, "rank": os.environ.get("RANK")}), file=record
        )
    if (refused := flag("--refuse")) and " ".join(WORDS).count(refused) > 1:
        print("ValueError: the root cause", *["  a frame"] * 30, sep="\n", flush=True)
        sys.exit(f"error: unknown {refused}")
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
