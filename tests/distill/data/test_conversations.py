"""The conversation is the unit of splitting and sampling, and the test is weighted as the traffic is."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from bench import intervals
from distill.data import (
    Conversation,
    Limits,
    Linker,
    Source,
    hash_words,
    only_test,
    parse_row,
    read_prompts,
    split_data,
)
from distill.data.splitting.splits import conversation_ids
from eval.decode import Decoded
from eval.stats import accept_length, speedup
from tests import chats, tiny

RENDERER = chats.renderer(max_tokens=20_000)
WORDS = [a + b + c for a in "bdgkmprst" for b in "aeiou" for c in "lnx"]
GREETING = "Hello! I am the shop's assistant, and I can help you with orders, returns, payments and deliveries."
TEMPLATE = " ".join(random.Random(1).choices(WORDS, k=60))
GENERIC = ["yes", "Thanks!", "Can you explain that in more detail, please?"]


@pytest.fixture
def read(tmp_path):
    def reading(*sources, linker=None, weights=(None, None)):
        paths = [tiny.write_rows(tmp_path / f"{id(rows)}.jsonl", rows) for rows in sources]
        named = [Source(str(path), weight=weight) for path, weight in zip(paths, weights, strict=False)]
        return read_prompts(named, RENDERER, linker=linker)

    return reading


def say(rng, case, count=9):
    return f"case{case} {' '.join(rng.choices(WORDS, k=count))}"


def log(rng, case, turns=6, window=99, generic=0.0, opening=(), newest=str, system=None):
    """Yield a request for each turn. `newest` rewrites the last message, as an application that adds context does."""
    said = list(opening)
    for turn in range(turns):
        is_generic = turn and rng.random() < generic
        said.append(rng.choice(GENERIC) if is_generic else say(rng, case))
        messages = chats.said(*said[:-1], newest(said[-1]))[-window:]
        yield {"messages": [*([{"role": "system", "content": system}] if system else []), *messages]}
        said.append("Done." if is_generic and window > 9 else say(rng, case))


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def variants(rng, case):
    text = say(rng, case)
    return prompts(text, text.upper(), f"{text}?", f"[2026-03-01T10:0{case % 9}:07Z] {text}", f"Retry 7f{case}: {text}")


def edited(rng, case):
    words = say(rng, case, 30).split()
    return prompts(" ".join(words), " ".join([*words[:15], "changed", *words[16:]]))


def shifted(rng, case):
    """Return three excerpts of one text, of which none holds another."""
    words = rng.choices(WORDS, k=48)
    return prompts(*(f"case{case} {' '.join(words[start : start + 40])}" for start in (0, 4, 8)))


def retrieved(rng, documents):
    return lambda question: f"Context: {rng.choice(documents)}\n\nQuestion: {question}"


DOCUMENTS = [" ".join(random.Random(seed).choices(WORDS, k=50)) for seed in range(2, 502)]
LOGS = {
    "whole history": log,
    "sliding history": lambda rng, case: log(rng, case, window=3),
    "sliding history with yes": lambda rng, case: log(rng, case, window=5, generic=0.4),
    "generic turns and canned replies": lambda rng, case: log(rng, case, generic=0.6),
    "a scripted opening": lambda rng, case: log(rng, case, opening=["Hi", GREETING, "I need help", "With what?"]),
    "a common system prompt": lambda rng, case: log(rng, case, system=TEMPLATE),
    "retrieved text": lambda rng, case: log(rng, case, turns=3, newest=retrieved(rng, [say(rng, case, 60)])),
    "a few retrieved texts": lambda rng, case: log(rng, case, turns=3, newest=retrieved(rng, DOCUMENTS[:3])),
    "case, punctuation and stamps": variants,
    "a changed word": edited,
    "shifted excerpts": shifted,
    "a long turn after two histories": lambda rng, case: [
        {"messages": chats.said(say(rng, case), say(rng, case), text)} for text in [say(rng, case, 14)] * 2
    ],
    "a few system texts": lambda rng, case: [
        {"system": f"You help {name}.", "prompt": text} for text in [say(rng, case)] for name in "ABCD"
    ],
    "many retries with ids": lambda rng, case: prompts(
        *(f"{rng.getrandbits(128):032x} {text}" for text in [say(rng, case)] * 25)
    ),
    "other retrieved texts": lambda rng, case: prompts(
        *(f"{say(rng, case, 40)} {text}" for text in [say(rng, case)] * 3)
    ),
    "one template": lambda rng, case: prompts(f"{TEMPLATE} {say(rng, case, 4)} {TEMPLATE[:80]}"),
    "one question about many texts": lambda rng, case: [{"system": say(rng, case), "prompt": "Summarise it."}],
    "no spaces": lambda rng, case: prompts(
        *(f"{lead}case{case} " + "".join(map(chr, range(20000 + 9 * case, 20012 + 9 * case))) for lead in ("", "你好"))
    ),
}


def cases_in(contents, groups):
    found = {}
    for content, group in zip(contents, groups, strict=True):
        found.setdefault(group, set()).update(re.findall(r"case(\d+)", repr(content).lower()))
    return sorted(sorted(map(int, cases)) for cases in found.values())


def cases_by_group(reading):
    return cases_in([each.content for each in reading.conversations], conversation_ids(reading.entries, reading.linker))


def linked_cases(rows):
    """Return the cases in each conversation. Linking needs no tokens, so the rows are not rendered."""
    linker = Linker()
    contents = [parse_row(row, {}).content for row in rows]
    for content in contents:
        conversation = Conversation((0,), content)
        linker.add(conversation, RENDERER.user_and_system_text(conversation))
    return cases_in(contents, linker.link().groups.tolist())


@pytest.mark.parametrize("count", [12, 80])
@pytest.mark.parametrize("kind", LOGS)
def test_the_rows_of_a_conversation_are_joined_and_no_others(kind, count):
    rng = random.Random(0)
    rows = [row for case in range(count) for row in LOGS[kind](rng, case)]
    rng.shuffle(rows)
    assert linked_cases(rows) == [[case] for case in range(count)]


def test_shared_retrieved_texts_split_no_conversation_and_do_not_glue_the_log():
    rng = random.Random(0)
    groups = linked_cases([r for n in range(300) for r in log(rng, n, 4, newest=retrieved(rng, DOCUMENTS))])
    assert sorted(case for cases in groups for case in cases) == list(range(300))
    assert max(map(len, groups)) <= 15


def test_examples_from_a_pool_do_not_glue_the_log():
    rng = random.Random(0)
    pool = [[" ".join(rng.choices(WORDS, k=14)) for _ in range(2)] for _ in range(600)]
    rows = [chats.said(*(text for pair in rng.sample(pool, 3) for text in pair), say(rng, case)) for case in range(400)]
    assert max(map(len, linked_cases(rows))) <= 10


def test_long_conversations_are_held_out_no_more_often_and_a_giant_one_never(read):
    rng = random.Random(0)
    rows = [row for case in range(400) for row in log(rng, case, turns=12 if case % 4 == 0 else 1, window=3)]
    summary = split_data(read(rows), None, Limits()).summary
    assert summary["used"]["training"] > 0.85 * len(rows)
    for seed in range(6):
        rows = [{"prompt": say(rng, seed), "session_id": f"s{max(row, 60)}"} for row in range(70)]
        summary = split_data(read(rows), None, Limits()).summary
        assert summary["in_giant_conversations"] == 61 <= summary["used"]["training"]


def test_an_id_joins_rows_that_share_no_text_unless_it_is_the_same_for_all(read):
    rng = random.Random(0)
    rows = [{"prompt": say(rng, row % 10), "session_id": f"s{row % 10}"} for row in range(40)]
    assert cases_by_group(read(rows)) == [[case] for case in range(10)]
    assert len(cases_by_group(read([row | {"session_id": "production"} for row in rows]))) == 40
    assert len(cases_by_group(read(rows[:20], rows[20:]))) == 20  # Short ids recur by chance in other sources.


def test_a_draft_remembers_only_the_turns_that_tell_a_conversation(read):
    linker = Linker()
    read(prompts("Hello there", "Where is my blue parcel?"), linker=linker)
    assert linker.telling_hashes().tolist() == [hash_words(["where", "is", "my", "blue", "parcel"])]


def test_a_separate_test_takes_its_whole_conversations_out_of_training(read):
    rng = random.Random(0)
    linker = Linker()
    rows = [list(log(rng, case, window=3)) for case in range(30)]
    test = read([own[-1] for own in rows[:10]], linker=linker)
    data = split_data(read([row for own in rows for row in own[:-1]], linker=linker), test, Limits(None, 4, None))
    assert data.summary["rejected"] == {"also a test prompt": 50}
    assert not any(re.search(r"case\d\b", repr(each.content)) for each in data.splits.training)


def test_a_limit_takes_as_many_conversations_as_it_can(read):
    rng = random.Random(0)
    reading = read([row for case in range(400) for row in log(rng, case, turns=5)])
    splits = split_data(reading, None, Limits(None, 16, 48)).splits
    assert len({each.group for each in splits.selection}) == 16
    assert set(Counter(each.group for each in splits.test).values()) == {2, 3}
    assert len({each.group for each in splits.test}) == 20
    assert len({len(each.content.messages) for each in splits.selection}) > 2  # Not only first turns.
    first = only_test(reading, Limits(test=20)).splits.test
    assert max(int(re.search(r"case(\d+)", repr(each.content))[1]) for each in first) > 200  # Not the log's start.


def shares(test, label):
    found = Counter()
    for each in test:
        found[label(each)] += each.weight / len(test)
    return found


def test_the_test_follows_the_traffic_and_keeps_the_rare_categories(read):
    rng = random.Random(0)
    rows = [{"prompt": say(rng, n), "category": "chat" if n % 10 else f"rare{n // 10 % 4}"} for n in range(4000)]
    test = split_data(read(rows), None, Limits(None, 4, 48)).splits.test
    assert Counter(each.category for each in test) == {"chat": 40} | {f"rare{n}": 2 for n in range(4)}
    assert shares(test, lambda each: each.category)["chat"] == pytest.approx(0.9)
    many = [row | {"category": "chat" if n % 10 else f"rare{n}"} for n, row in enumerate(rows[:500])]
    test = only_test(read(many), Limits(test=48)).splits.test
    assert shares(test, lambda each: each.category)["chat"] == pytest.approx(0.9)


def test_repeats_and_the_sources_weights_count(read):
    rng = random.Random(0)
    rows = prompts(*(say(rng, case) for case in range(10)))
    test = only_test(read(rows + rows[:1] * 30), Limits()).splits.test
    assert sorted(each.weight for each in test) == pytest.approx([0.25] * 9 + [7.75])
    test = only_test(read(rows[:8], rows[8:], weights=(1, 3)), Limits()).splits.test
    assert sum(each.weight for each in test[8:]) / 10 == pytest.approx(0.75)


def test_a_benchmark_is_cut_after_its_first_rows_with_equal_weights(read):
    rng = random.Random(0)
    reading = read(prompts(*(say(rng, case) for case in range(100))))
    test = only_test(reading, Limits(test=7)).splits.test
    assert [(each, each.weight) for each in test] == [(each, 1) for each in reading.conversations[:7]]


def test_a_weight_counts_like_so_many_requests():
    plain = [Decoded([], [0] * 9, [1] * 8, seconds=9, conversation=number) for number in range(2)]
    drafted = [replace(plain[0], rounds=[4, 4], seconds=3), replace(plain[1], seconds=10)]
    weighted = [[replace(side[0], weight=3), side[1]] for side in (plain, drafted)]
    assert accept_length(weighted[1]) == accept_length([drafted[0]] * 3 + [drafted[1]])
    assert speedup(*weighted).value == pytest.approx(36 / 19)


@pytest.mark.slow
@pytest.mark.parametrize("name", intervals.LOGS)
def test_the_interval_holds_the_truth_nine_times_in_ten_on_clustered_logs(name):
    covered, bias, _ = intervals.coverage(intervals.LOGS[name], 1000)
    assert 0.9 <= covered <= 0.99
    assert abs(bias) < 0.015
