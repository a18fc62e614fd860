"""Starts, stops and restarts a job of several ranks on a stored corpus of two sizes. Linux only."""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.common import run_benchmark, show
from conf.compose import compose_config
from conf.schema import Config
from distill import Document
from distill.data import Lazy
from distill.drafters import Corpus
from distill.run import RunFolder
from train.budget import Budget
from train.data.features import TargetFeatures
from train.data.stored_corpus import CORPUS, keep_corpus
from train.stages.start import open_run, record_start


class Repeated(Lazy[Document]):
    """Makes up a corpus of any size from a few random documents."""

    def __init__(self, count: int, tokens: int, vocabulary: int) -> None:
        rows = torch.randint(vocabulary, (1000, 2, tokens // 2)).tolist()
        self._count = count
        self._documents = [Document(tuple(prompt), tuple(reply)) for prompt, reply in rows]

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> Document:
        return self._documents[index % len(self._documents)]


def first_step(overrides: list[str], folder: Path, count: int) -> tuple[float, float]:
    """Start the ranks. Return the seconds until a step is logged, and the most memory that one then has to itself."""
    metrics = folder / "metrics.jsonl"
    metrics.touch()
    logged = metrics.stat().st_size
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared = os.environ | meeting | {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "train.distill", *overrides]
    began = time.perf_counter()
    ranks = [subprocess.Popen(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(count)]
    try:
        while metrics.stat().st_size <= logged:
            if any(rank.poll() is not None for rank in ranks):
                raise SystemExit("A rank has stopped before the first step.")
            time.sleep(0.1)
        statuses = (Path(f"/proc/{rank.pid}/status").read_text() for rank in ranks)
        return time.perf_counter() - began, max(
            int(re.findall(r"RssAnon:\s+(\d+)", s)[0]) for s in statuses
        ) * 1024 / 1e6
    finally:
        for rank in ranks:
            rank.terminate()  # They save a snapshot, from which the next start resumes.
        for rank in ranks:
            rank.wait()


def store_corpus(config: Config, count: int, tokens: int) -> None:
    """Begin a run, and give it a made-up corpus of so many documents."""
    run = RunFolder(Path(str(config.run.dir)))
    with open_run(config, run, Budget(config, run)) as (inputs, data):
        record_start(run, config, inputs=inputs, data=data)
        documents = Repeated(count, tokens, inputs.target.vocab_size)
        keep_corpus(run.path, Corpus(documents, TargetFeatures(inputs.target, ()), "made up"))


def measure(config: Config, options: argparse.Namespace) -> None:
    rows = []
    for count in map(int, options.documents.split()):
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*config.overrides, f"run.dir={folder}", "wandb.mode=disabled", "features.mode=online"]
            overrides += ["train.log_every=1"]
            store_corpus(compose_config(overrides, {}), count, options.tokens)
            start, _ = first_step(overrides, Path(folder), options.ranks)
            restart, memory = first_step(overrides, Path(folder), options.ranks)
            rows.append([count, round(Path(folder, CORPUS).stat().st_size / 1e6), start, restart, round(memory)])
    columns = ["Documents", "Corpus, MB", "Until the first step, s", "After a restart, s", "A rank's own memory, MB"]
    show(f"{options.ranks} ranks, documents of {options.tokens} tokens", columns, rows)


if __name__ == "__main__":
    run_benchmark(measure, documents="100000 1000000", tokens=256, ranks=2)
