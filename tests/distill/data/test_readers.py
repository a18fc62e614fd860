import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distill.data import Source, read_prompts, values
from distill.data.files import json_rows
from distill.errors import UserError
from tests import chats

RENDERER = chats.renderer("{{ messages[0].content }}")
TEXTS = ['Say "hi", then; stop', "Déjà\u2028vu\x85 日本", "third"]
GOOD = "".join(f'{{"prompt": "p{index}"}}\n' for index in range(10))


def table(texts, delimiter=",", header=("id", "Prompt ")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return file.getvalue()


def lines(texts):
    return "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in texts)


FILES = {
    "a.jsonl": lines,
    "lines.json": lines,
    "a.log": lines,
    "a.json": lambda texts: json.dumps([{"prompt": text} for text in texts], ensure_ascii=False),
    "indented.JSON": lambda texts: json.dumps([{"PROMPT": text} for text in texts], indent=2),
    "wrapped.json": lambda texts: json.dumps({"version": 1, "data": [{"prompt": text} for text in texts]}),
    "strings.json": json.dumps,
    "wrapped strings.json": lambda texts: json.dumps({"prompts": texts}),
    "a.jsonl.1": lines,
    "fenced.csv": lambda texts: f"```csv\n{table(texts)}```\n",
    "notes.csv": lambda texts: "Owner:,Bob\nQuery,select * from x\n\n" + table(texts),
    "stream.json": lambda texts: "\n".join(json.dumps({"prompt": text}, indent=1) for text in texts),
    "lists.jsonl": lambda texts: "".join(json.dumps(chats.said(text)) + "\n" for text in [*texts, texts[0]]),
    "a.csv": table,
    "semicolons.csv": lambda texts: "sep=;\nPrompt\nExported today;\n\n" + table(texts, ";") + ";\n",
    "a.tsv": lambda texts: table(texts, "\t"),
    "tabs.txt": lambda texts: table(texts, "\t"),
}


@pytest.fixture
def read(tmp_path):
    def run(content, name="data.jsonl", **source):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts([Source(str(tmp_path / name), **source)], RENDERER)

    return run


def texts_of(reading):
    return [RENDERER.tokenizer.decode(conversation.prompt) for conversation in reading.conversations]


@pytest.mark.parametrize("name", [*FILES, "a.txt"])
def test_a_file_as_people_save_it_gives_the_same_prompts(read, name):
    clean = FILES.get(name, "\n".join)(TEXTS)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for ending in ("\n", "\r\n", "\r", "\n\n"):
            content = (ending + clean.replace("\n", ending)).encode(encoding)
            for reading in (read(content, name), read(gzip.compress(content), f"{name}.gz")):
                assert (texts_of(reading), reading.skipped) == (TEXTS, [])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), max_size=9), max_size=5
    ),
    st.sampled_from(list(FILES)),
)
def test_any_text_survives_any_container(read, monkeypatch, endings, name):
    monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", 7)
    texts = list(dict.fromkeys(f"x{ending}" for ending in ["", *endings]))
    assert texts_of(read(FILES[name](texts), name)) == texts


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.sampled_from(list(FILES)), st.integers(0, 200), st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_file_is_accounted_for_or_refused(read, name, start, length, noise):
    content = FILES[name](TEXTS).encode()
    try:
        counts = read(content[:start] + noise + content[start + length :], name).counts()
    except UserError as error:
        assert name in str(error)
    else:
        assert counts["read"] == counts["kept"] + sum(counts["rejected"].values()) > 0


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", GOOD + '{"prompt": "cu', "11: not valid JSON"),
        ("a.json", "[\n" + GOOD.replace("\n", ",\n") + '{"prompt": "cu', "12: the file is cut off"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-4], "11: the file is cut off"),
        ("a.csv", table([f"p{i}" for i in range(10)]) + "10", "12: the file is cut off"),
        ("a.csv", table([f"p{i}" for i in range(10)]).replace("\n5,", '\nx,"stray\n5,'), "7: a quote is not closed"),
        ("a.csv", table([f"p{i}" for i in range(10)]) + "10,one,two\n", "12: more cells"),
        ("a.jsonl", GOOD.encode() + b'{"prompt": "caf\xe9"}', "11: not valid UTF-8"),
        ("a.jsonl", GOOD + '{"prompt": "\\ud800"}', "11: not valid UTF-8"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}\n" + GOOD, "1: nested deeper than 64"),
        ("a.jsonl", "[INFO] started\n" + GOOD, "1: not valid JSON"),
        ("a.jsonl", GOOD + "[" * 100_000, "11: nested deeper than 64"),
        ("a.jsonl", json.dumps({"prompt": "a" * 200_000}) + "\n" + GOOD, "1: larger than 150,000"),
        ("a.jsonl", json.dumps({"prompt": "a" * 500}) + "\n" + GOOD, "1: longer than 400 tokens"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_row_costs_only_itself(read, caplog, monkeypatch, name, content, place):
    monkeypatch.setattr(values, "MAX_CHARACTERS", 150_000)
    reading = read(content, name)
    assert texts_of(reading) == [f"p{index}" for index in range(10)]
    assert reading.counts()["read"] == 11
    assert f"{name}:{place}" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "holds no rows"),
        ("a.json", " [ ]", "holds no rows"),
        ("a.csv", "prompt\n", "holds no rows"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"},\n{"prompt": "a long row"}]', r"a\.json:2: .* not valid JSON"),
        ("a.jsonl", '{"text": "a"}', r"fields are 'text'\. Set data\.fields\.prompt"),
        ("a.jsonl", GOOD + "oops\n" * 11, "11 of 21 rows are unusable"),
        ("a.csv", "a,b\n1,2\n", r"is a header.*data\.fields\.prompt"),
        ("a.csv", "id,Text,Type\n1,How so,question\n2,It broke,problem\n", r"is a header.*data\.fields\.prompt"),
        ("a.csv", "prompt,Prompt\n1,2\n", "two columns are called prompt"),
        ("a.csv", "prompt,question\n1,2\n", "both prompt and question"),
        ("a.json", '{"prompt": {"0": "a"}}', 'orient="records"'),
        ("a.xlsx", b"PK\3\4...", "Save it as CSV"),
        ("a.png", b"\x89PNG\0\0\0\rIHDR\0\0\0\1\0\0\0\1\b\6\0\0\0\x1f\0", "not UTF-8 text"),
        ("a.html", "<html>", "is not JSONL"),
        ("a.parquet", b"PAR1\0\0", "damaged"),
        ("a.jsonl.gz", b"\x1f\x8b\x08\0 not gzip at all", "damaged"),
    ],
)
def test_a_wrong_file_stops_with_the_cause(read, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content, name)


def test_a_folder_of_splits_gives_the_one_asked_for(tmp_path):
    for name in ("train", "test"):
        (tmp_path / f"{name}-0001.txt").write_text(name)
    assert texts_of(read_prompts([Source(str(tmp_path), split="test")], RENDERER)) == ["test"]


def test_a_folder_loses_no_file_in_silence(tmp_path, caplog):
    for name in ("LICENSE-DATA.txt", "sales.txt.1", "test-prep.txt", "train.txt", "val.txt", "z.xlsx"):
        (tmp_path / name).write_text(name[:2])
    (tmp_path / "license-questions.jsonl").write_text(lines(["li"]))
    assert texts_of(read_prompts([Source(str(tmp_path))], RENDERER)) == ["li", "sa", "tr"]
    assert f"{tmp_path}/test-prep.txt, {tmp_path}/val.txt, {tmp_path}/z.xlsx." in caplog.text


def test_a_row_with_a_list_in_it_is_no_wrapper(tmp_path):
    rows = [{"request": {"text": "a"}, "examples": []}, {"request": {"text": "b"}, "examples": [{"prompt": "x"}]}]
    rows.append({"request": {"text": "c"}, "examples": ["y", "z"]})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = Source(str(tmp_path / "a.jsonl"), fields={"prompt": "request.text"})
    assert texts_of(read_prompts([source], RENDERER)) == ["a", "b", "c"]


def test_tables_with_odd_headers_and_unquoted_text(read):
    assert texts_of(read("Log\nprompt,kind,time_to_first_token\nHi,chat,low\nWhy,question,low\n", "a.csv")) == [
        "Hi",
        "Why",
    ]
    assert texts_of(read("My export\nprompt,2024\nHi,x\nWhy,y\n", "a.csv")) == ["Hi", "Why"]
    assert texts_of(read(",prompt,type\n0,Reset it,question\n1,Why,other\n", "a.csv")) == ["Reset it", "Why"]
    assert texts_of(read("question\nOne, two; three\n", "a.csv")) == ["One, two; three"]
    assert texts_of(read('text\tid\n"Hi" she said\t1\n', "a.tsv", fields={"prompt": "Text"})) == ['"Hi" she said']


def test_parquet_rows_lose_the_nulls_of_merged_objects(tmp_path):
    tools = [{"name": "f", "parameters": {"a": 1}}, {"name": "g", "parameters": {"b": 2}}]
    written = [{"messages": chats.said("Hi"), "tools": [tool]} for tool in tools]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(written), tmp_path / "a.parquet")
    renderer = chats.renderer(chats.MAPPED_ARGUMENTS)
    reading = read_prompts([Source(str(tmp_path / "a.parquet"))], renderer)
    prompts = [renderer.tokenizer.decode(conversation.prompt) for conversation in reading.conversations]
    assert prompts == [f"[{json.dumps(tool)}]<|user|>Hi</s><|assistant|>" for tool in tools]


def test_folders_and_globs_pass_over_what_is_not_data(tmp_path):
    for name, content in {
        "dt=1/a.jsonl": lines("a"),
        "dt=2/b.csv": table("b"),
        "README.txt": "x",
        ".git/c.txt": "x",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    for path, expected in {"": "ab", "*": "ab", "**/*.csv": "b", "dt=[1]": "a"}.items():
        assert texts_of(read_prompts([Source(f"{tmp_path}/{path}")], RENDERER)) == list(expected)
    for path, cause in {f"{tmp_path}/*.tsv": "holds no data files", "data/promts.jsonl": "There is no file"}.items():
        with pytest.raises(UserError, match=cause):
            read_prompts([Source(path)], RENDERER)


def test_a_hub_data_set_is_read_through_datasets_and_streamed_up_to_a_limit(monkeypatch, tmp_path):
    (tmp_path / "test.jsonl").write_text(GOOD)
    load = datasets.load_dataset
    calls = []

    def from_local_copy(path, name, **options):
        calls.append((path, name, options["streaming"]))
        return load("json", data_files={"test": str(tmp_path / "test.jsonl")}, cache_dir=str(tmp_path), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_local_copy)
    assert len(read_prompts([Source("some/set", "main", "test")], RENDERER).entries) == 10
    assert texts_of(read_prompts([Source("some/set", None, "test", max_rows=2)], RENDERER)) == ["p0", "p1"]
    assert calls == [("some/set", "main", False), ("some/set", None, True)]
    with pytest.raises(UserError, match="did not load as a hub data set"):
        read_prompts([Source("some/set", "main", "other")], RENDERER)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compression_is_known_by_the_content_and_not_by_the_name(read, module):
    packed = module.compress(GOOD.encode())
    for content, name in ((packed, "a.jsonl"), (packed, "a.jsonl.gz"), (GOOD, "a.jsonl.gz")):
        assert len(texts_of(read(content, name))) == 10
    with pytest.raises(UserError, match="is damaged"):
        read(packed[:8] + b"\xff" * 13 + packed[21:], "a.jsonl")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_broken_character_in_utf_16_costs_its_row(read, encoding):
    reading = read(("\ufeff" + lines(["a\ud83db"]) + GOOD).encode(encoding, "surrogatepass"))
    assert (len(reading.entries), reading.rejected) == (10, {"not valid UTF-8": 1})


def test_an_array_survives_what_python_javascript_and_hands_write_into_it(read):
    content = b'[{"prompt": "a", "score": NaN},\n{"prompt": "\\ud83d"},\n{"prompt": "caf\xe9"},\n{"prompt": "b"},\n]'
    reading = read(content, "a.json")
    assert (texts_of(reading), reading.rejected) == (["a", "b"], {"not valid UTF-8": 2})


def test_a_text_files_line_with_a_tab_is_a_prompt_and_no_header(read):
    for texts in (["a", "Problem\tSolution", "b"], ["a", "b", "c", "d", "Query\tx", "e\tf"], ["Question\tAnswer"]):
        assert texts_of(read("\n".join(texts), "a.txt")) == texts


def test_lines_above_a_header_are_warned_of(read, caplog):
    read("Export\n\n" + table(["a"]), "a.csv")
    assert "a.csv:3 is taken as the header. Lines above it, not read: 1" in caplog.text


def test_stray_quotes_swallow_no_rows(read, caplog):
    assert texts_of(read('id\tprompt\n7\t"Go on\n8\tmore\n9\ta 3"\n', "a.tsv")) == ['"Go on', "more", 'a 3"']
    assert "a.tsv:2 has a stray quote" in caplog.text
    reading = read('id,prompt\n1,"Go on\n2,more\n3,a 3"\n4,"One, two\nthree, four"\n', "a.csv")
    assert texts_of(reading) == ["more", 'a 3"', "One, two\nthree, four"]
    assert reading.rejected == {"a quote is not closed": 1}
    assert texts_of(read('id,prompt\n1,"Add:\n2,3\n4,5"\n', "a.csv")) == ["Add:\n2,3\n4,5"]
    assert texts_of(read('kind\tprompt\nx\t"Go on\ny\ta 3"\n', "b.tsv")) == ["Go on\ny\ta 3"]
    assert "b.tsv:2: this line and the next 1 are read as one row" in caplog.text


@pytest.mark.parametrize("header", ["id, prompt, kind", "id,prompt,kind"])
def test_a_space_after_a_comma_cuts_no_quoted_cell(read, header):
    assert texts_of(read(f'{header}\n1, "Well, then"\n2, "Two\nlines", x\n', "a.csv")) == ["Well, then", "Two\nlines"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_windows_1252_keeps_its_accents_and_another_alphabet_is_not_guessed(read, caplog, name):
    texts = ["plain", "Größe, “5” €", "naïve"]
    reading = read(FILES.get(name, "\n".join)(texts).encode("cp1252"), name)
    assert texts_of(reading) == texts
    assert caplog.text.count("read as Windows-1252") == 1
    assert read("a\nb\nЖизнь\n".encode("cp1251"), "a.txt").rejected == {"not valid UTF-8": 1}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_nul_costs_its_row(read, name):
    reading = read(FILES.get(name, "\n".join)(["a", "b?", "c"]).replace("?", "\0" * 9), name)
    assert (texts_of(reading), reading.rejected) == (["a", "c"], {"it holds a NUL character": 1})


def test_stray_quotes_are_read_in_linear_time(read, monkeypatch):
    parsed = []
    reader = csv.reader

    def counting(lines, **options):
        return reader((parsed.append(each) or each for each in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    content = "id,prompt\n0,first\n" + "".join(f'{n},a","b\n' for n in range(500)) + '7,"Two\nlines"\n'
    with pytest.raises(UserError, match="500 of 502 rows are unusable"):
        read(content, "a.csv")
    assert len(parsed) < 5 * 500


@pytest.mark.parametrize("name", ["a.jsonl", "indented.JSON", "stream.json"])
@pytest.mark.parametrize("around", ["```json\n{}\n```\n", "// Exported today\n\n# by me\n{}"])
def test_json_may_stand_in_a_code_fence_or_below_a_comment(read, name, around):
    reading = read(around.format(FILES[name](TEXTS)), name)
    assert (texts_of(reading), reading.skipped) == (TEXTS, [])
