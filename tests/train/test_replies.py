import itertools
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from conf.schema import FeaturesConfig
from distill.errors import UserError
from distill.runtime.device import KERNELS
from distill.sampling import Sampling
from distill.targets.generation import ReplyWriter
from tests import tiny
from train.data import store
from train.data.features import TargetFeatures
from train.data.replies import ReplyCache

TAPS = (0, 1, 3)


@pytest.mark.parametrize("kernels", KERNELS)
def test_batched_replies_and_features_equal_those_made_one_by_one(model, kernels):
    """Rows stop at different times, so they are moved and refilled."""
    target = tiny.load_target(model, kernels)
    prompts = tiny.prompts(11)
    stop = tiny.generate(model, prompts[0], 4)[-1]
    target.stop_tokens = frozenset([stop])

    written = list(ReplyWriter(target, tiny.GREEDY, 20, batch_size=4, taps=TAPS).write(prompts))

    assert sorted(document.prompt for document, _ in written) == sorted(prompts)
    assert len({len(document.reply) for document, _ in written}) > 2
    for document, stored in written:
        assert list(document.reply) == tiny.generate(model, document.prompt, 20, stop)
        assert_close(stored.float(), torch.cat(TargetFeatures(target, TAPS)([document]), -1), atol=1e-3, rtol=1e-2)


def test_a_sampled_reply_depends_on_the_seed_and_not_on_its_batch(target):
    def replies(prompts, **settings):
        return {document for document, _ in ReplyWriter(target, Sampling(1.0), 10, **settings).write(prompts)}

    prompts = tiny.prompts(7)
    assert replies(prompts, batch_size=1) == replies(prompts[::-1], batch_size=5)
    assert not replies(prompts) & replies(prompts, seed=1)


def test_sampled_replies_follow_the_sampling_setting(target):
    prompt = tiny.prompts(1)[0]
    sampling = Sampling(0.7, top_k=3)
    writers = (ReplyWriter(target, sampling, 1, seed=seed) for seed in range(400))
    drawn = torch.tensor([next(writer.write([prompt]))[0].reply[0] for writer in writers])
    expected = sampling.probabilities(target.pretrained.load()(torch.tensor([prompt])).logits[:, -1])[0]
    assert_close(drawn.bincount(minlength=64) / 400, expected, atol=0.07, rtol=0)


class Counting(ReplyWriter):
    """Records what it is asked for, and is interrupted after `limit` replies."""

    limit = None

    def write(self, prompts, after_step):
        self.asked = list(prompts)
        yield from itertools.islice(super().write(prompts, after_step), self.limit)
        if self.limit:
            raise KeyboardInterrupt


def test_the_stage_resumes_with_no_gap_and_no_repeat(target, tmp_path):
    prompts = tiny.prompts(9)
    writer = Counting(target, Sampling(1.0), 8)
    whole = ReplyCache(tmp_path / "whole", writer).fill(prompts, writer)
    writer.limit = 4
    with pytest.raises(KeyboardInterrupt):
        ReplyCache(tmp_path, writer).fill(prompts, writer)
    writer.limit = None
    assert ReplyCache(tmp_path, writer).fill(prompts[::-1], writer) == whole[::-1]
    assert len(writer.asked) == 5


def test_the_cache_is_keyed_by_weights_and_sampling(target, tmp_path):
    prompts = tiny.prompts(2)
    writer = ReplyWriter(target, Sampling(1.0), 8)
    ReplyCache(tmp_path, writer).fill(prompts, writer)
    retrained = tiny.load_target(tiny.save_model(tmp_path / "model", seed=1))
    assert ReplyCache(tmp_path, replace(writer, batch_size=1)).get(prompts[0])
    for change in ({"seed": 1}, {"max_new_tokens": 9}, {"sampling": Sampling(1.0, top_k=5)}, {"target": retrained}):
        assert not ReplyCache(tmp_path, replace(writer, **change)).get(prompts[0])


def test_a_damaged_shard_is_written_again(target, tmp_path, caplog):
    prompts = tiny.prompts(2)
    writer = ReplyWriter(target, tiny.GREEDY, 8)
    documents = ReplyCache(tmp_path, writer).fill(prompts, writer)
    (shard,) = tmp_path.rglob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-5])
    assert ReplyCache(tmp_path, writer).fill(prompts, writer) == documents
    assert "is damaged" in caplog.text


def storage(target, root, mode, max_gb=1.0):
    features = TargetFeatures(target, TAPS)
    features.choose_storage(
        FeaturesConfig(mode=mode, max_gb=max_gb), root, [len(prompt) + 8 for prompt in tiny.prompts(5)]
    )
    return features


def test_features_are_cached_where_the_estimate_fits(target, tmp_path, monkeypatch):
    needed = sum(len(prompt) + 8 for prompt in tiny.prompts(5)) * 4 * 32 * 2 / 1e9
    assert storage(target, tmp_path, "auto", needed * 1.01).store is not None
    assert storage(target, tmp_path, "auto", needed * 0.99).store is None
    assert storage(target, tmp_path, "cache", 0).store is not None
    assert storage(target, tmp_path, "online").store is None
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert storage(target, tmp_path, "auto").store is None
    with pytest.raises(UserError, match=r"features\.mode=online"):
        storage(target, tmp_path, "cache")


@pytest.mark.parametrize("while_writing", [True, False])
def test_cached_features_need_no_further_pass_of_the_target(target, tmp_path, monkeypatch, while_writing):
    features = storage(target, tmp_path, "cache")
    writer = ReplyWriter(target, tiny.GREEDY, 8, taps=TAPS)
    documents = ReplyCache(tmp_path, writer).fill(tiny.prompts(5), writer, features.store if while_writing else None)
    online = TargetFeatures(target, TAPS)(documents)
    if not while_writing:
        features.complete(documents)
    monkeypatch.setattr(target, "forward", None)
    assert_close(storage(target, tmp_path, "cache")(documents), online, atol=1e-3, rtol=1e-2)


def test_finished_replies_reach_the_disk_while_others_are_still_written(target, tmp_path, monkeypatch):
    writer = ReplyWriter(target, tiny.GREEDY, 8, batch_size=2)
    prompts = tiny.prompts(3)
    read = target.forward
    on_disk = []

    def slow_read(*arguments, **named):
        on_disk.append(sum(ReplyCache(tmp_path, writer).get(prompt) is not None for prompt in prompts))
        return read(*arguments, **named)

    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: 20 * len(on_disk)))
    monkeypatch.setattr(target, "forward", slow_read)
    ReplyCache(tmp_path, writer).fill(prompts, writer)
    assert on_disk[-1] == 2
