"""When a store reads its shards through."""

from datetime import datetime, timedelta
from unittest import mock

import torch

from train.data import store


def test_a_shard_is_checked_again_only_after_a_change_or_a_day(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "user_cache", lambda: tmp_path / "user")
    monkeypatch.setattr(store, "find_damage", check := mock.Mock(wraps=store.find_damage))
    with store.Store(tmp_path / "cache") as written:
        written["key"] = torch.ones(64)

    def open_after(seconds):
        """Return whether the store has the key, and whether it checked the shard."""
        check.reset_mock()
        monkeypatch.setattr(store, "datetime", mock.Mock(now=lambda: datetime.now() + timedelta(seconds=seconds)))
        return "key" in store.Store(tmp_path / "cache"), check.called

    assert open_after(-60) == open_after(-60) == (True, True)
    assert [open_after(60), open_after(60), open_after(90000)] == [(True, True), (True, False), (True, True)]
    (shard,) = (tmp_path / "cache").iterdir()
    times = shard.stat().st_ctime_ns
    while shard.stat().st_ctime_ns == times:
        shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert open_after(60) == (False, True)
