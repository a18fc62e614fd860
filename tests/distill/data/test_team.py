"""Several processes, here threads, share the reading of prompts."""

import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from distill import UserError
from distill.data import Limits, Renderer, Source, Team, read_prompts, split_data
from tests import chats, jobs, tiny


def as_team(count, work):
    """Return what each member's work gives or raises, and the bytes of each message."""
    barrier = threading.Barrier(count, timeout=60)
    posted = [b""] * count
    sizes = []

    def run(member):
        def gather(value):
            posted[member] = pickle.dumps(value)
            sizes.append(len(posted[member]))
            barrier.wait()
            values = list(map(pickle.loads, posted))
            barrier.wait()
            return values

        try:
            return work(Team(member, count, gather))
        except UserError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count))), sizes


@pytest.mark.parametrize("logged", [False, True])
def test_each_member_renders_its_share_and_gets_the_splits_of_one_alone(tmp_path, monkeypatch, logged):
    draw = random.Random(0)
    rows = []
    for number in range(60):
        texts = [f"the {number}th question is {draw.random()}", "a reply", "yes", "more", "x" * (number * 8), "end"]
        rows += [{"messages": chats.said(*texts[:end]), "temperature": number % 3} for end in (2, 4, 6)]
    rows += [*draw.sample(rows, 30), *[{"unknown": 1}] * 5]
    draw.shuffle(rows)
    parts = rows[:150], rows[150:]
    sources = [Source(str(tiny.write_rows(tmp_path / f"{len(part)}.jsonl", part))) for part in parts]
    rendered = {}
    conversations = Renderer.conversations

    def counted(renderer, contents):
        rendered[threading.get_ident()] = rendered.get(threading.get_ident(), 0) + len(contents)
        return conversations(renderer, contents)

    def read(team):
        data = split_data(read_prompts(sources, chats.renderer(), logged, team=team), None, Limits())
        return data.key, data.summary, list(data.splits.training), [(c, c.group, c.weight) for c in data.splits.test]

    alone = read(None)
    monkeypatch.setattr(Renderer, "conversations", counted)
    assert as_team(3, read)[0] == [alone] * 3
    assert sorted(rendered.values()) == [33, 86, 96]
    assert len(alone[1]["rejected"]) >= 2
    assert alone[1]["shortened"]


def test_large_and_small_results_keep_their_order_and_travel_in_short_messages():
    rows = [bytes([index % 256]) * (300_000 if index < 40 else 1) for index in range(3000)]
    results, sizes = as_team(3, lambda team: list(team.merge(team.share(rows), size=len)))
    assert results == [rows] * 3
    assert max(sizes) < 5e6


def test_one_members_refusal_stops_all():
    def check(row):
        if row == 700:
            raise UserError("Row 700 is damaged.")
        return row

    errors, _ = as_team(2, lambda team: list(team.merge(map(check, team.share(range(999))), size=lambda _: 1)))
    assert list(map(str, errors)) == ["Row 700 is damaged."] * 2


@pytest.mark.slow
def test_two_ranks_read_the_prompts_that_one_reads(command, small_job, tmp_path):
    job = ["prepare", *small_job, f"data.path={tiny.write_prompts(tmp_path / 'many.jsonl', 150)}", "data.limit=6"]
    command(*job, "run.dir=one")
    ended = jobs.run(2, *job, "run.dir=two")
    assert ended.codes == [0, 0]
    assert "Replies: 6 cached, 0 to write." in ended.logs[0]
    assert tiny.read(Path("one/data.json")) == tiny.read(Path("two/data.json"))
