"""A request's grammar, stop strings and length hold in replies, in the teacher, in verification and in an engine."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

import draftsmith
from conf.compose import compose_config
from distill import Dialogue, Document, Sampler, Sampling, UserError, image_key, strip_marks, terms_of, with_terms
from distill.bundles import Bundle
from distill.data import BadRow, Chat, TermsReader, parse_row
from distill.drafters import Corpus, Shape
from distill.engines import engines
from distill.engines.server import Server
from distill.marks import NO_TERMS, Grammar, Terms, mark_image, prompt_record, read_prompt
from distill.objectives.base import Teacher
from distill.targets import ReplyWriter
from eval.decode import Decoded, decode
from eval.inputs import Inputs
from eval.judges.shared_test import SharedTest
from eval.verify import verify, verify_block
from tests import tiny
from tests.terms import save_byte_model
from train.data.features import TargetFeatures
from train.data.stored_corpus import CORPUS, KeptDocuments, keep_corpus
from train.data.turns import Turns

PATTERN = r"(ab|cd|x){2,9}[0-9]"
LETTERS = Terms(grammar=Grammar("regex", PATTERN))
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22, 333]}}, "required": ["n"]}
CLOSED = SCHEMA | {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def target(folder):
    return tiny.load_target(folder, stops=True)


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    recipe = tiny.RECIPES["eagle3"]
    documents = [each for each, _ in ReplyWriter(target, Sampling(1.0), 20).write(asking(LETTERS, 24))]
    corpus = Corpus(documents, TargetFeatures(target, recipe.feature_layers(target.pretrained)))
    trained = tiny.trained(target, recipe, data=corpus, max_steps=20)
    return tiny.reloaded(trained.drafter, tmp_path_factory.mktemp("draft"), target)


def asking(terms, count=4):
    return [with_terms(prompt, terms) for prompt in tiny.prompts(count)]


def spelt(target, reply):
    return target.pretrained.tokenizer.decode(reply, skip_special_tokens=True)


def constrained_distribution(model, tokenizer, prompt, reply, texts):
    """The stock model's next token, among those that lead to one of the texts. It uses no grammar library."""
    said = tokenizer.decode(reply)
    words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    allowed = torch.tensor([any(text.startswith(said + word) for text in texts) for word in words])
    allowed[tiny.STOP] = said in texts
    with torch.no_grad():
        logits = model(torch.tensor([[*strip_marks(prompt), *reply]])).logits[0, -1]
    return logits.masked_fill(~allowed, -torch.inf).softmax(-1)


TEXTS = [f"{a}{b}{c}" for a in ("ab", "x") for b in ("cd", "x") for c in ("1", "x2")]
FEW = Terms(grammar=Grammar("regex", "|".join(TEXTS)))


@pytest.mark.parametrize("shape", [Shape(0), Shape(3), Shape(3, nodes=8)])
def test_greedy_output_is_that_of_the_constrained_target(folder, target, draft, shape):
    model = AutoModelForCausalLM.from_pretrained(folder)
    accepted = 0
    for prompt in asking(FEW, 6):
        reply = []
        while reply[-1:] != [tiny.STOP]:
            reply.append(
                int(constrained_distribution(model, target.pretrained.tokenizer, prompt, reply, TEXTS).argmax())
            )
        run = decode(target, prompt, 20, Sampler(tiny.GREEDY), draft=draft, shape=shape)
        assert run.output_ids == reply
        accepted += sum(run.accepted)
    assert bool(accepted) == bool(shape.depth)


@pytest.mark.parametrize(
    ("shape", "verifier"), [(Shape(3), verify), (Shape(3), verify_block), (Shape(2, nodes=4), verify)]
)
def test_sampled_output_has_the_enumerated_distribution(folder, target, draft, shape, verifier):
    model = AutoModelForCausalLM.from_pretrained(folder)
    (prompt,) = asking(FEW, 1)
    exact = Counter()
    open_replies = [((), 1.0)]
    while open_replies:
        reply, chance = open_replies.pop()
        if reply[-1:] == (tiny.STOP,):
            exact[spelt(target, reply)] += chance
            continue
        p = constrained_distribution(model, target.pretrained.tokenizer, prompt, reply, TEXTS)
        open_replies += [((*reply, token), chance * float(p[token])) for token in p.nonzero()[:, 0].tolist()]
    sampler = Sampler(Sampling(1.0))
    runs = [decode(target, prompt, 20, sampler, draft=draft, shape=shape, verifier=verifier) for _ in range(250)]
    seen = Counter(spelt(target, run.output_ids) for run in runs)
    assert seen.keys() <= exact.keys()
    expected = [len(runs) * chance / exact.total() for chance in exact.values()]
    assert chisquare([seen[text] for text in exact], expected).pvalue > 1e-3


@pytest.mark.parametrize("general", [False, True])
def test_written_replies_are_those_of_decoding_whatever_their_neighbours_ask(folder, general):
    target = tiny.load_target(folder, stops=True, general=general)
    kinds = LETTERS, NO_TERMS, replace(LETTERS, stop=("dx", "bc", "xx", "ba")), Terms(max_tokens=3)
    prompts = [prompt for terms in kinds for prompt in asking(terms)]
    written = {each.prompt: list(each.reply) for each, _ in ReplyWriter(target, tiny.GREEDY, 24).write(prompts)}
    assert written == {prompt: decode(target, prompt, 24, Sampler(tiny.GREEDY)).output_ids for prompt in prompts}
    assert all(re.fullmatch(PATTERN, spelt(target, written[prompt])) for prompt in asking(LETTERS))
    assert {len(written[prompt]) for prompt in asking(kinds[3])} == {3}


def test_a_stop_string_ends_the_reply_within_a_round_and_across_tokens(target, draft):
    for prompt in asking(LETTERS):
        whole = decode(target, prompt, 24, Sampler(tiny.GREEDY)).output_ids
        stop = spelt(target, whole[:2])[-2:] + spelt(target, whole[2:3])[:1]
        end = next(count for count in range(len(whole) + 1) if stop in spelt(target, whole[:count]))
        stopping = with_terms(prompt, replace(LETTERS, stop=("never", stop)))
        assert decode(target, stopping, 24, Sampler(tiny.GREEDY), draft=draft).output_ids == whole[:end]
        assert target.until_end(stopping, whole) == tuple(whole[:end])


@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(1.0), Sampling(1.0, top_k=50)])
def test_the_teacher_has_the_masked_distribution(folder, target, sampling):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ((document, _),) = ReplyWriter(target, tiny.GREEDY, 20).write(asking(FEW, 1))
    batch = target.pack([document], target.runtime.device)
    final = target.features_of(target.new_cache(), document, ()).final
    mass = Teacher(target, torch.arange(target.vocab_size), sampling).mass(
        final[batch.anchors], batch.masks_at(batch.anchors)
    )
    values = mass.values
    if mass.tokens is not None:
        values = torch.zeros(len(values), target.vocab_size).scatter_(1, mass.tokens, values)
    for count, row in enumerate(values, 1):
        reply = document.reply[:count]
        expected = constrained_distribution(model, target.pretrained.tokenizer, document.prompt, reply, TEXTS)
        torch.testing.assert_close(row, expected, atol=1e-4, rtol=0)


def test_training_reads_the_masks(target):
    recipe = tiny.RECIPES["eagle3"]
    documents = [each for each, _ in ReplyWriter(target, tiny.GREEDY, 20).write(asking(LETTERS, 3))]
    bare = [Document(tuple(strip_marks(each.prompt)), each.reply) for each in documents]
    features = TargetFeatures(target, recipe.feature_layers(target.pretrained))
    masked, free = (tiny.trainer(target, recipe, Corpus(own, features)).step(0) for own in (documents, bare))
    assert abs(masked["train/loss"] - free["train/loss"]) > 0.1


def masks_of(target, document):
    batch = target.pack([document], target.runtime.device)
    return sorted(bytes(row.tolist()) for row in batch.masks_at(batch.anchors))


def test_dialogues_and_bundles_have_the_masks_of_their_turns(target):
    writer = ReplyWriter(target, tiny.GREEDY, 20)
    ((first, _),) = writer.write(asking(LETTERS, 1))
    ((second, _),) = writer.write([with_terms((*strip_marks(first.prompt), *first.reply, 7, 8), LETTERS)])
    ((other, _),) = writer.write([with_terms((1, 5, 4, 9, 9), FEW)])
    dialogue = Dialogue.from_turns([first, second])
    assert dialogue.length == second.length
    assert list(dialogue.turns()) == [first, second]
    assert masks_of(target, dialogue) == sorted(masks_of(target, first) + masks_of(target, second))
    assert masks_of(target, Bundle.join([other, dialogue])) == sorted(
        masks_of(target, other) + masks_of(target, dialogue)
    )


TERMS = st.builds(
    Terms,
    adapter=st.sampled_from([None, "a"]),
    grammar=st.sampled_from([None, LETTERS.grammar]),
    stop=st.sampled_from([(), ("\n",)]),
    max_tokens=st.sampled_from([None, 5]),
)


@given(st.lists(st.integers(0, 300_000), min_size=1, max_size=4), TERMS, st.sampled_from([None, 0, -1]))
def test_marks_keep_the_ids_the_images_and_the_terms(ids, terms, image_at):
    plain = list(ids)
    if image_at is not None:
        plain[image_at] = mark_image(ids[image_at], 2**128 - 1)
    prompt = with_terms(plain, terms)
    stored = read_prompt(json.loads(json.dumps(prompt_record(prompt, "ids"))), "ids")
    assert stored == prompt
    assert (strip_marks(stored), image_key(stored), terms_of(stored)) == (ids, image_key(plain), terms)
    assert (prompt == tuple(plain)) == (terms == NO_TERMS)


def test_a_stored_corpus_keeps_the_terms(tmp_path):
    kinds = LETTERS, NO_TERMS, Terms("a", "b", stop=("é",)), LETTERS
    documents = [Document(with_terms((1, 2, 3), terms), (4, 5)) for terms in kinds]
    keep_corpus(tmp_path, Corpus(documents, None))
    kept = list(KeptDocuments(tmp_path / CORPUS))
    assert kept == documents
    assert tuple(terms_of(each.prompt) for each in kept) == kinds


def read(target, **fields):
    row = parse_row({"model": "m", "messages": [{"role": "user", "content": "a"}]} | fields, {})
    return TermsReader(target.pretrained).read(row.constraints, row.model, row.content.tools)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": json.dumps({"type": "json_object", "schema": SCHEMA})},
        {"text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"generationConfig": {"responseSchema": SCHEMA | {"type": "OBJECT"}, "responseMimeType": "application/json"}},
        {"format": SCHEMA},
        {"extra_body": {"guided_json": json.dumps(SCHEMA)}},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"sampling_params": {"json_schema": json.dumps(SCHEMA)}},
        {"json_schema": SCHEMA | {"properties": SCHEMA["properties"] | {"of_another_row": None}, "title": None}},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}},
    ],
)
def test_every_api_gives_the_same_schema(target, fields):
    terms, lost = read(target, **fields)
    assert (json.loads(terms.grammar.text), lost) == (CLOSED, set())


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[123]"}, "[123]"),
        ({"regex": r"a/b\d"}, r"a/b\d"),
        ({"structured_outputs": {"choice": ["yes", 'n"é']}}, 'yes|n"é'),
        ({"guided_choice": "['on', 'off']"}, "on|off"),
        ({"grammar": 'root ::= "a" tail\ntail ::= [0-9] [0-9]'}, r"a\d\d"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        ({"tools": TOOLS, "tool_choice": "required"}, r"(?s)\[\s*(\{\s*\"name\"\s*:\s*\"f\".*|\{?\s*)"),
    ],
)
def test_each_kind_of_grammar_shapes_the_reply(target, fields, pattern):
    (prompt,) = asking(read(target, **fields)[0], 1)
    assert re.fullmatch(pattern, spelt(target, decode(target, prompt, 60, Sampler(tiny.GREEDY)).output_ids))


def test_stops_and_lengths_are_read_and_the_rest_is_named(target):
    terms, lost = read(target, stop="\n", max_completion_tokens="7.0", logit_bias={"5": 2}, stop_token_ids=[4])
    assert terms == Terms(stop=("\n",), max_tokens=7)
    assert lost == {"the request's logit_bias", "the request's stop"}
    assert read(target, max_tokens=-1, response_format={"type": "text"}) == (NO_TERMS, set())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"json_schema": {"type": "object", "$ref": "#/nowhere"}}, "schema cannot be compiled.*nowhere"),
        ({"json_schema": '{"type": '}, "not JSON"),
        ({"json_schema": {"$ref": "http://example.invalid/schema"}}, "schema cannot be compiled"),
        ({"regex": "(a"}, "regex cannot be compiled"),
        ({"regex": "a" * 300_000}, "longer than"),
        ({"grammar": "root ::= missing"}, "grammar cannot be compiled"),
        ({"tools": TOOLS, "tool_choice": {"name": "g"}}, "not among the tools"),
    ],
)
def test_a_grammar_that_cannot_be_compiled_rejects_its_row_with_the_reason(target, fields, reason):
    with pytest.raises(BadRow, match=reason):
        read(target, **fields)


class Recorder:
    """Takes the place of a client, and keeps the last request."""

    root = "server"

    def model(self):
        return "base"

    def text(self, path):
        return json.dumps([{"id": 0, "path": "/x/other.gguf"}, {"id": 1, "path": "/x/sql.gguf"}])

    def json(self, path, body):
        self.body = json.loads(json.dumps(body))
        return {"choices": [{"token_ids": [3]}], "output_ids": [3], "meta_info": {}, "tokens": [3], "timings": {}}


def test_each_engine_is_sent_the_terms_in_its_own_fields(monkeypatch):
    schema = json.dumps(CLOSED)
    prompt = with_terms((1, 2, 3), Terms("sql", "w", Grammar("json", schema), stop=("\n",), max_tokens=5))
    wanted = {
        "vllm": {"prompt": [1, 2, 3], "model": "sql", "structured_outputs": {"json": schema}, "max_tokens": 5},
        "sglang": {"input_ids": [1, 2, 3], "lora_path": "sql", "json_schema": schema, "max_new_tokens": 5},
        "llama.cpp": {"prompt": [1, 2, 3], "lora": [{"id": 1, "scale": 1}], "json_schema": CLOSED, "n_predict": 5},
    }
    for name, fields in wanted.items():
        engine = engines()[name]
        for method in ("totals", "forget_replies"):
            monkeypatch.setattr(type(engine), method, lambda *_: {})
        monkeypatch.setattr(type(engine), "counters", lambda _, client, before, replies, tokens: replies)
        client = Recorder()
        Server(engine, client, tiny.GREEDY, 9, seed=0).serve([prompt])
        assert (fields | {"stop": ["\n"]}).items() <= (client.body | client.body.get("sampling_params", {})).items()
    with pytest.raises(UserError, match="no regex"):
        engines()["llama.cpp"].terms_fields(Recorder(), LETTERS)


def constrained_job(small_job, folder):
    rows = [{"model": "m", "prompt": f"{number} {number * 7919}", "regex": PATTERN} for number in range(40)]
    path = tiny.write_rows(Path("log.jsonl"), [*rows, rows[0] | {"regex": "("}])
    return [*small_job, f"target.model={folder}", f"data.path={path}", "eval.max_new_tokens=24", "run.dir=run"]


@pytest.mark.parametrize("extra", [[], ["sampling.temperature=1", "replies.per_prompt=2", "drafter=dflash"]])
def test_a_job_keeps_the_grammar_from_the_replies_to_a_later_test(command, small_job, folder, target, extra):
    command("distill", *constrained_job(small_job, folder), *extra)
    command("eval", "draft=run", "run.dir=again")
    replies = [each.reply for each in KeptDocuments(Path("run", CORPUS))]
    replies += [row["output_ids"] for run in ("run", "again") for row in tiny.read(f"{run}/samples.jsonl")]
    assert all(re.fullmatch(PATTERN, spelt(target, reply)) for reply in replies)
    summary = tiny.read("run/data.json")
    assert not summary["lost"]
    assert [reason[:28] for reason in summary["rejected"]] == ["its regex cannot be compiled"]
    assert not [each for each in tiny.read("run/report.json")["findings"] if each["blocks"]]
    speculator = draftsmith.load("run")
    assert speculator.generate("a", guided_choice=["yes", "no"]).text in ("yes", "no")
    with pytest.raises(UserError, match=r"colour.*logit_bias"):
        speculator.generate("a", logit_bias={"3": 1}, colour=1)


def test_constraints_can_be_turned_off_and_are_then_named(command, small_job, folder):
    command("distill", *constrained_job(small_job, folder), "data.constraints=false", "run.test=false")
    assert list(tiny.read("run/data.json")["lost"]) == ["the request's regex"]
    assert not any(any(each.grammars) for each in KeptDocuments(Path("run", CORPUS)))


def test_a_resumed_test_keeps_the_terms(tmp_path):
    run = Decoded(list(with_terms((1, 2, 3), replace(LETTERS, adapter="a"))), [4])
    for time_each in (lambda prompts: [(0, [[run]])], None):
        (((resumed,),),) = SharedTest(tmp_path, "key").run([None], time_each, [0])
        assert terms_of(resumed.prompt_ids) == terms_of(run.prompt_ids)


def test_a_turn_is_learnt_once_and_never_if_it_is_held_out_whatever_its_limit(folder):
    renderer = Inputs(compose_config([f"target.model={folder}"])).renderer
    chats = [Chat([{"role": "user", "content": text}]) for text in ("asked twice", "asked twice", "held out")]
    plain = renderer.conversations(chats)
    limited = [replace(each, prompt=with_terms(each.prompt, Terms(max_tokens=n))) for n, each in enumerate(plain, 5)]
    groups = Turns(renderer, {hash(plain[2].prompt)}).groups(limited)
    assert [turn.prompt for group in groups for turn in group.turns] == [limited[0].prompt]
