"""Each limit on memory, tried at its real size in a process with a cap on its memory and its processor time."""

import gzip
import multiprocessing
import os
import resource
import tempfile
from dataclasses import replace

import psutil
import pyarrow.parquet
import pytest

from distill.data import Source, Spool, read_prompts
from distill.errors import UserError
from tests import chats, jobs

pytestmark = pytest.mark.slow
GOOD = b'{"prompt": "a", "response": "Yes."}\n'


def _read(path, logged, pipe):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    renderer = replace(chats.renderer(max_tokens=4096), context=8192)
    read_prompts([Source(str(path), max_rows=1)], renderer)  # Imports and thread pools come before the cap.
    memory = psutil.Process().memory_info().data + (600 << 20)
    seconds = round(sum(os.times()[:2])) + 40
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        pipe.send(dict(read_prompts([Source(str(path))], renderer, logged, 1).rejected))
    except UserError as error:
        pipe.send(str(error))


def capped(path, logged=False):
    ours, theirs = multiprocessing.Pipe()
    process = jobs.CONTEXT.Process(target=_read, args=(path, logged, theirs))
    process.start()
    process.join()
    assert process.exitcode == 0
    return ours.recv()


def repeated(path, start, end, megabytes, rows):
    """Write a small gzip file whose rows, after a good one, hold so many million characters."""
    row = gzip.compress(start) + gzip.compress(b"a" * 1_000_000) * megabytes + gzip.compress(end)
    path.write_bytes(gzip.compress(GOOD) + row * rows)
    return path


def test_many_huge_prompts_are_never_in_memory_together(tmp_path):
    assert list(capped(repeated(tmp_path / "a.jsonl.gz", b'{"prompt": "', b'"}\n', 30, 24)).values()) == [24]


def test_a_huge_reply_is_not_tokenised(tmp_path):
    path = repeated(tmp_path / "a.jsonl.gz", b'{"prompt": "b", "response": "', b'"}\n', 30, 2)
    assert capped(path, logged=True) == {"a reply that is many times longer than the target's context": 2}


def test_an_endless_line_is_not_read_to_its_end(tmp_path):
    assert "a.jsonl.gz:2: this line is" in capped(repeated(tmp_path / "a.jsonl.gz", b'{"prompt": "', b"", 20_000, 1))


def test_parquet_rows_that_share_one_huge_value_come_a_few_at_a_time(tmp_path):
    values = pyarrow.DictionaryArray.from_arrays([0] * 8 + [1] * 40, ["a", "a" * 20_000_000])
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": values}), tmp_path / "a.parquet", **options)
    assert sorted(capped(tmp_path / "a.parquet").values()) == [7, 40]


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    with pytest.raises(UserError, match=f"no room to write {tempfile.gettempdir()}.*TMPDIR"):
        Spool(["a"])[0]
