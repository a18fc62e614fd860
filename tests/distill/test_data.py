import json
import random

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from distill.data.chat import messages_of
from distill.data.prompts import read_prompts, split
from distill.data.readers import BadRow, Source, read_rows
from distill.errors import UserError
from distill.pretrained import Pretrained
from tests import tiny

IDS = (1, 7, 8, 2, 3)
GOOD = "".join(f'{{"prompt": "w{token}"}}\n' for token in range(10, 20))


@pytest.fixture
def read(model, tmp_path):
    def run(content, tokenizer=None):
        path = tmp_path / "data.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(Source(str(path)), tokenizer or Pretrained(str(model)).tokenizer, 20)

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "w7 w8"},
        {"Question": "w7 w8", "answer": "w9"},
        {"turns": ["w7 w8", "w9"], "category": "x"},
        {"messages": [{"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9"}]},
        {"prompt": [{"role": "user", "content": "w7 w8"}], "messages": None},
    ],
)
def test_each_shape_renders_through_the_template(read, row):
    assert read(json.dumps(row)).prompts == [IDS]


def test_history_stays_in_the_prompt(read):
    messages = [{"role": role, "content": f"w{i + 7}"} for i, role in enumerate(["user", "assistant", "user"])]
    assert read(json.dumps({"messages": messages})).prompts == [(1, 7, 2, 8, 2, 9, 2, 3)]


def test_bos_comes_once_with_a_template_and_without(read, model):
    tokenizer = Pretrained(str(model)).tokenizer
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    assert read('{"prompt": "w7 w8"}', tokenizer).prompts == [IDS]
    tokenizer.chat_template = None
    assert read('{"prompt": "w7 w8"}', tokenizer).prompts == [(1, 7, 8)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n  \n"])
def test_files_as_people_save_them(read, encoding, ending):
    reading = read(ending.join(['{"prompt": "w7\u2028w8"}', '{"prompt": "w9"}']).encode(encoding))
    assert (reading.prompts, reading.rejected) == ([IDS, (1, 9, 2, 3)], {})


def test_every_row_is_kept_or_rejected_with_its_place(read, caplog):
    bad = ['{"prompt": "w10"}', '{"text": "x"}', '{"prompt": " "}', json.dumps({"prompt": "w5 " * 30}), '{"prompt": "w']
    counts = read(GOOD.encode() + b'{"prompt": "caf\xe9"}\n' + "\n".join(bad).encode()).counts()
    assert (counts["read"], counts["kept"], len(counts["rejected"]), counts["rejected"]["duplicate"]) == (16, 10, 6, 1)
    assert "data.jsonl:11: not valid UTF-8" in caplog.text
    assert "data.jsonl:16: not valid JSON" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no rows"),
        ('[{"prompt": "a"}]', "JSON array"),
        (b"PAR1\0\0", "not UTF-8"),
        ('{"a": 1}', ":1: no mess"),
    ],
)
def test_a_wrong_file_stops_with_the_cause(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


def test_a_hub_data_set_is_read_through_datasets(model, monkeypatch, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"question": "w7 w8"}\n')
    load, calls = datasets.load_dataset, []

    def from_local_copy(path, name, split):
        calls.append((path, name, split))
        return load("json", data_files={"test": str(tmp_path / "test.jsonl")}, split=split, cache_dir=str(tmp_path))

    monkeypatch.setattr(datasets, "load_dataset", from_local_copy)
    tokenizer = Pretrained(str(model)).tokenizer
    assert read_prompts(Source("some/set", "main", "test"), tokenizer, 20).prompts == [IDS]
    assert calls == [("some/set", "main", "test")]
    with pytest.raises(UserError, match="did not load as a hub data set"):
        read_prompts(Source("some/set", "main", "other"), tokenizer, 20)


def test_a_missing_file_is_not_sought_on_the_hub():
    with pytest.raises(UserError, match="There is no file"):
        read_rows(Source("data/promts.jsonl"))


KEYS = st.sampled_from(["prompt", "turns", "messages", "role", "content", "other"])
LEAVES = st.none() | st.integers() | st.text(max_size=3) | st.just("user")


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)))
def test_any_json_is_a_conversation_or_a_bad_row(row):
    try:
        assert messages_of(row)[-1]["role"] == "user"
    except BadRow as reason:
        assert str(reason)


@given(st.integers(3, 400), st.integers(0, 9))
def test_splits_are_disjoint_and_ignore_the_order_of_the_file(count, seed):
    prompts = [(index,) for index in range(count)]
    splits = split(prompts)
    assert splits == split(random.Random(seed).sample(prompts, count))
    assert sorted(splits.training + splits.selection + splits.test) == prompts
    assert all(vars(splits).values())


def test_too_few_prompts_are_refused():
    with pytest.raises(UserError, match="at least 3"):
        split(tiny.prompts(2))


def test_held_out_prompts_stay_out_of_training_when_a_test_file_replaces_them():
    prompts = [(index,) for index in range(50)]
    assert split(prompts, [(99,)]).training == split(prompts).training
