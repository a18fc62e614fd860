import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill.data import Chat, Source, read_prompts
from distill.data.prompts import Entry
from distill.data.splitting import splits
from distill.data.splitting.splits import conversation_ids, mix
from distill.errors import UserError
from distill.files import digest
from tests import chats, tiny


def entries(count, source=0, category=None):
    return [Entry(digest([source, index]), (1000 * source + index,), source, category) for index in range(count)]


def split(own, test=()):
    """Split entries whose first hash names their conversation."""
    return splits.split(own, [entry.history[0] for entry in own], [entry.history[0] for entry in test])


def split_reading(reading):
    return splits.split(reading.entries, conversation_ids(reading.entries, reading.linker))[:3]


def parts_of(rows, tmp_path):
    reading = read_prompts(
        [Source(str(tiny.write_rows(tmp_path / "rows.jsonl", rows)))], chats.renderer(max_tokens=2000)
    )
    return [[reading.conversations[index].content.messages for index in part] for part in split_reading(reading)]


@given(st.integers(3, 400), st.integers(0, 9))
def test_splits_are_disjoint_and_ignore_the_order_of_the_file(count, seed):
    orders = entries(count), random.Random(seed).sample(entries(count), count)
    first, second = ([[order[index] for index in part] for part in split(order)[:3]] for order in orders)
    assert first == second
    assert sorted(entry for part in first for entry in part) == sorted(orders[0])
    assert all(first)


def test_a_logged_conversation_stays_in_one_split_whatever_its_system_prompt_says(tmp_path):
    rows = [
        [{"role": "system", "content": f"It is {end} o'clock"}, *chats.said(*f"q{n} a r b s".split()[:end])]
        for n in range(40)
        for end in (1, 3, 5, 5)
    ]
    parts = [Counter(messages[1]["content"] for messages in part) for part in parts_of(rows, tmp_path)]
    assert [len(part) for part in parts] == [24, 8, 8]
    assert {count for part in parts for count in part.values()} == {3}


def test_shared_few_shot_examples_do_not_make_one_conversation(tmp_path):
    rows = [chats.said("1+1", "2", "2+2", "4", f"{n}+3") for n in range(40)]
    assert list(map(len, parts_of(rows, tmp_path))) == [24, 8, 8]


def test_too_few_conversations_are_refused():
    with pytest.raises(UserError, match="at least 3"):
        split(entries(2))


def test_a_separate_test_takes_its_conversations_out_and_moves_nothing_else():
    own = entries(50)
    assert split(own, entries(1, source=1)) == split(own)
    continued = Entry("other", (*own[7].history, 99999), 0, None)
    parts = split(own, [continued])
    assert parts.leaked == 1
    assert 7 not in parts.training + parts.selection + parts.test


def test_every_source_is_held_out_from():
    both = entries(400) + entries(10, source=1)
    assert Counter(both[index].source for index in split(both).test) == {0: 20, 1: 2}


@pytest.mark.parametrize(("limit", "counts"), [(8, {0: 2, 1: 6}), (None, {0: 30, 1: 90})])
def test_weights_set_the_shares_and_lose_no_row(limit, counts):
    both = entries(30) + entries(5, source=1)
    mixed = mix(range(35), both, weights=[None, 3], limit=limit)
    assert Counter(both[index].source for index in mixed) == counts
    assert len(set(mixed)) == (7 if limit else 35)


@pytest.mark.parametrize("system", ["Be brief.", "This is step {}."])
def test_the_steps_of_an_agents_trace_stay_together(tmp_path, system):
    steps = chats.said(*"ab" * 25, roles=["assistant", "tool"])
    rows = [
        chats.said(system.format(end), f"{task}", roles=["system", "user"]) + steps[:end]
        for task in range(5)
        for end in range(0, 46, 2)
    ]
    assert [len(part) for part in parts_of(rows, tmp_path)] == [69, 23, 23]


def test_the_split_ignores_how_the_rows_were_rendered_and_how_many_a_conversation_has():
    own = entries(100)
    rendered = [entry._replace(key=digest(entry.key)) for entry in own]
    assert split(rendered) == split(own)
    last = split(own).training[-1]
    repeated = [own[last]._replace(key=digest(turn), history=(last, 5000 + turn)) for turn in range(15)]
    assert split(own + repeated)[1:] == split(own)[1:]


def test_prompts_shared_with_a_separate_test_move_no_other_into_training():
    own = entries(200)
    whole = split(own)
    assert split(own, [own[index] for index in whole.selection[:5]]) == (
        whole.training,
        whole.selection[5:],
        whole.test,
        5,
    )
    assert split(own, [own[index] for index in whole.selection])[:2] == (whole.training[1:], whole.training[:1])


@pytest.mark.parametrize("template", [chats.PLAIN, chats.OPENS_THINKING], ids=["plain", "thinking"])
@pytest.mark.parametrize("field", ["prompt", "prompt_ids"])
def test_a_log_of_rendered_prompts_keeps_its_conversations_together(tmp_path, template, field):
    renderer = chats.renderer(template)
    rows = []
    for number, end in itertools.product(range(40), (1, 3, 5)):
        system = [{"role": "system", "content": f"It is {end} o'clock"}]
        text = renderer.template.prompt(Chat(system + chats.said(*f"q{number} a r b s".split()[:end])), end + 1)
        rows.append({"request": {field: text if field == "prompt" else renderer.tokenizer.encode(text)}})
    reading = read_prompts([Source(str(tiny.write_rows(tmp_path / "rows.jsonl", rows)))], renderer)
    parts = [Counter(index // 3 for index in part) for part in split_reading(reading)]
    assert [list(part.values()) for part in parts] == [[3] * 24, [3] * 8, [3] * 8]
