"""A stand-in for a vLLM that writes replies and hands over hidden states, on a stock transformers model."""

import fcntl
import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests import tiny


class StatesServer(ThreadingHTTPServer):
    """`spoil` may change the tensors of a request for one token. After `lives` such requests, the server is down.

    A request of tests/stand_in.py names a folder and layers of its own in `export`, or None for a plain answer.
    """

    request_queue_size = 128

    def __init__(self, model, folder, layers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = AutoModelForCausalLM.from_pretrained(model)
        self.folder = folder
        self.layers = layers
        self.spoil = lambda tensors: tensors
        self.lives = float("inf")
        self.most_files = 0
        self.asked = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.model.model.norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "last", inputs[0]))
        folder.mkdir(exist_ok=True)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    @torch.no_grad()
    def answer(self, prompt, length, layers):
        with self.lock:
            ids = torch.tensor([prompt])
            reply = self.model.generate(ids, attention_mask=ids >= 0, max_new_tokens=length, do_sample=False)
            states = [*self.model(ids, output_hidden_states=True).hidden_states[:-1], self.last]
        return reply[0, len(prompt) :].tolist(), torch.stack([states[layer][0] for layer in layers], 1)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": "target"}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.append(body["max_tokens"])
        if server.asked.count(1) > server.lives:
            self._send(503, {})
            return
        export = body.get("export", (server.folder, server.layers))
        reply, states = server.answer(body["prompt"], body["max_tokens"], export[1] if export else [0])
        tensors = {"hidden_states": states, "token_ids": torch.tensor(body["prompt"])}
        choice = {"token_ids": reply, "finish_reason": "stop" if reply[-1] == tiny.STOP else "length"}
        if not export:
            self._send(200, {"choices": [choice]})
            return
        path = Path(export[0], uuid.uuid4().hex)
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._send(200, {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}})
            time.sleep(0.002)  # As in vLLM, the response precedes the file.
            save_file(server.spoil(tensors), path)
            server.most_files = max(server.most_files, len(list(server.folder.glob("*.lock"))))

    def _send(self, status, value):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
