"""Few prompts get more replies, through variants whose rare words and numbers are replaced."""

import itertools
import json
import random
import string
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import draftsmith
from conf.compose import compose_config
from distill.data import Conversation
from distill.marks import mark_image
from eval.inputs import Inputs
from eval.prompts import read_data
from tests import jobs, tiny
from train.data.stored_corpus import KeptDocuments
from train.data.variants import Variants

FRUITS = [f"fruit{a}{b}" for a in "abc" for b in string.ascii_lowercase]
TOOLS = [f"tool{a}{b}" for a in "abc" for b in string.ascii_lowercase]
NAMES = [f"Name{a}{b}" for a in "ab" for b in string.ascii_lowercase]
WORDS = ["w3", "shop", "has", "and", "count", *string.digits, "\u0663", *FRUITS, *TOOLS, *NAMES]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A target whose head knows fruits from tools, and 60 prompts about fruits with one opening."""
    folder = tiny.save_model(tmp_path_factory.mktemp("words"), tokens=len(WORDS) + 3)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][[3 + WORDS.index(word) for word in FRUITS], 0] += 5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    rng = random.Random(0)
    texts = [
        f"shop 7 fruitaa {rng.choice(NAMES)} has {rng.randrange(10)} {fruit} and fruitaa count {fruit}"
        for fruit in FRUITS[1:61]
    ]
    data = tiny.write_rows(folder / "rows.jsonl", [{"prompt": text} for text in texts])
    sizes = "eval.max_new_tokens=8 eval.depths=[2] eval.limit=3 select.limit=2 select.evaluations=1 runtime.device=cpu"
    return [f"target.model={folder}", f"data.path={data}", "runtime.training_precision=fp32", *sizes.split()]


def variants_of(*overrides):
    inputs = Inputs(compose_config(overrides))
    prompts = read_data(inputs).splits.training
    texts = [inputs.pretrained.tokenizer.decode(each.prompt).split() for each in Variants(prompts, inputs)]
    return texts[: len(prompts)], texts[len(prompts) :]


def test_a_variant_replaces_rare_words_and_numbers_by_their_like_and_keeps_the_rest(job):
    originals, variants = variants_of(*job, "replies.per_prompt=5")
    assert len(variants) == 4 * len(originals)
    changed = set()
    for original, variant in zip(itertools.cycle(originals), variants):
        changed |= {place for place, pair in enumerate(zip(original, variant, strict=True)) if len(set(pair)) > 1}
        assert variant[4] in NAMES
        assert variant[6] in string.digits
        assert variant[7] == variant[11] in FRUITS
    assert changed == {4, 6, 7, 11}
    assert len(set(map(tuple, variants))) > 0.8 * len(variants)


def test_more_variants_extend_the_earlier_ones_so_that_their_replies_are_cached(job):
    few, many, other = (
        variants_of(*job, f"replies.per_prompt={count}", f"seed={seed}")[1] for count, seed in ((2, 0), (3, 0), (2, 1))
    )
    assert few == many[: len(few)] != other


def test_held_out_prompts_shape_no_variant(job, tmp_path):
    rows = [{"prompt": f"{tool} count {tool}"} for tool in TOOLS]
    others = [{"prompt": f"shop 7 fruitaa {name} count {fruit}"} for name in NAMES for fruit in FRUITS[1:4]]
    tests = (tiny.write_rows(tmp_path / f"{len(each)}.jsonl", each) for each in (rows, others))
    first, second = (variants_of(*job, "replies.per_prompt=3", f"eval.path={path}") for path in tests)
    assert first == second


def test_a_job_trains_on_variants_by_default_and_never_on_one_that_is_a_test_prompt(job, command):
    originals, variants = variants_of(*job, "replies.per_prompt=3")
    twins = [" ".join(words[1:-2]) for words in variants if words not in originals][:3]
    tiny.write_rows(Path("test.jsonl"), [{"prompt": text} for text in twins])
    draftsmith.distill(*job, "eval.path=test.jsonl", "train.max_steps=18", "train.epochs=1", "run.dir=run")
    summary = tiny.read("run/data.json")
    assert tiny.read("run/settings.json")["derived"]["replies.per_prompt"]["value"] == 3
    assert summary["variants"] == 2 * summary["used"]["training"]
    trained = [document.prompt for document in KeptDocuments(Path("run/corpus.safetensors"))]
    tested = {tuple(each["prompt"]) for each in tiny.read("run/prompts.json")["kept"]["test"]}
    assert len(set(trained)) == len(trained) > 2 * summary["used"]["training"]
    assert len(tested) == 3
    assert not tested & set(trained)


def test_a_prompt_with_an_image_is_not_varied(job):
    inputs = Inputs(compose_config([*job, "replies.per_prompt=2"]))
    marked = [Conversation((mark_image(3, key=1), *each.prompt)) for each in read_data(inputs).splits.training]
    assert [each.prompt for each in Variants(marked, inputs)] == 2 * [each.prompt for each in marked]


@pytest.mark.slow
def test_two_ranks_under_a_budget_answer_the_same_variants_of_dialogues(job, command):
    rows = [
        {"turns": [f"Nameaa has 3 {fruit}", f"count {tool}"]} for fruit, tool in zip(FRUITS[:20], TOOLS, strict=False)
    ]
    data = tiny.write_rows(Path("turns.jsonl"), rows)
    own = f"data.path={data}", "replies.per_prompt=3", "run.minutes=5", "train.max_steps=20", "run.dir=run"
    assert jobs.run(2, "distill", *job, *own).codes == [0, 0]
    turns = [len(document.spans) for document in KeptDocuments(Path("run/corpus.safetensors"))]
    assert turns.count(1) > 4  # Many of the 24 variants equal another prompt.
    assert turns.count(2) == tiny.read("run/data.json")["used"]["training"]


@pytest.mark.parametrize("source", ["replies.source=logged", "replies.source=server server.api=chat"])
def test_replies_that_need_messages_cannot_answer_variants(source):
    with pytest.raises(draftsmith.UserError, match=r"replies\.per_prompt needs new replies"):
        compose_config([*source.split(), "server.url=http://localhost:1", "replies.per_prompt=2"])
