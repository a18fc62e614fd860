"""A draft from elsewhere may have its own embedding, head or mask vector. It keeps them wherever it goes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distill import Sampler, Sampling, UserError, write_json
from distill.drafters import Shape, load_draft, saved_traits
from distill.drafters.block import Dflash2Recipe, DflashRecipe
from distill.drafters.tables import EMBEDDING, HEAD, MASK, MASK_FILE, ORIGIN_FILE, TABLES, own_tables
from distill.engines import engines
from distill.formats.gguf_models import GgufModel
from distill.formats.layouts import write_flat, write_speculators
from distill.targets import Pretrained
from tests import tiny

PROMPT = [1, 5, 4, 9, 20, 31]
OWN = [
    ("eagle3", EMBEDDING),
    *((family, table) for family in ("dflash", "dflash2", "dspark", "dspine") for table in TABLES),
]


def distributions(draft, target):
    taps = target.prefill(target.new_cache(), PROMPT[:-1], draft.feature_layers).taps[0]
    return draft.start(PROMPT, taps).propose(Shape(3), Sampler(Sampling(1.0), 0)).probabilities


def publish(folder, target, family, table=None):
    """Save a draft, give it a random table of its own, and return the recipe that starts from it."""
    folder.mkdir()
    draft = tiny.trained(target, tiny.RECIPES[family], max_steps=1).drafter
    draft.save(folder)
    if table == MASK:
        torch.save({"mask_token_id": draft.layout.mask_token, "embedding": torch.randn(32)}, folder / MASK_FILE)
    elif table:
        rows = len(draft.vocabulary) if table == HEAD else target.vocab_size
        tensors = load_file(folder / "model.safetensors") | {f"{table}.weight": 0.2 * torch.randn(rows, 32)}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return replace(tiny.RECIPES[family], init=str(folder))


def started(recipe, target, folder):
    """Return the draft that a recipe starts from, after saving and loading it."""
    return tiny.reloaded(tiny.trainer(target, recipe).drafter, folder, target)


@pytest.mark.parametrize(("family", "table"), OWN)
def test_a_warm_start_begins_as_the_published_draft(target, tmp_path, family, table):
    recipe = publish(tmp_path / "published", target, family, table)
    expected = distributions(load_draft(recipe.init, target), target)
    assert_close(distributions(started(recipe, target, tmp_path / "warm"), target), expected)
    assert own_tables(saved_traits(str(tmp_path / "warm"), target.pretrained).config) == [table]

    shared = started(replace(recipe, shared_tables=list(TABLES)), target, tmp_path / "shared")
    assert not torch.allclose(distributions(shared, target), expected)
    assert not own_tables(shared.config)


@pytest.mark.parametrize("table", TABLES)
def test_a_dflash_keeps_its_table_when_it_becomes_a_dflash2(target, tmp_path, table):
    init = publish(tmp_path / "published", target, "dflash", table).init
    extended = started(Dflash2Recipe(init=init, depth=3, selector_top_k=64), target, tmp_path / "warm")
    assert_close(distributions(extended, target), distributions(load_draft(init, target), target))


@pytest.mark.parametrize("table", [None, EMBEDDING])
def test_our_draft_follows_a_fine_tuned_target_except_in_its_own_tables(target, tmp_path, table):
    recipe = publish(tmp_path / "published", target, "eagle3", table)
    first = started(recipe, target, tmp_path / "first")
    write_json(tmp_path / "first" / ORIGIN_FILE, {"fingerprint": target.pretrained.fingerprint})
    tuned = tiny.load_target(tiny.save_model(tmp_path / "tuned", seed=1))
    second = tiny.trainer(tuned, replace(recipe, init=str(tmp_path / "first"))).drafter
    assert torch.equal(second.embedding, first.embedding if table else tuned.embedding.weight)


def test_a_copy_in_another_precision_is_no_table_of_its_own(target, tmp_path):
    recipe = publish(tmp_path / "published", target, "eagle3")
    path = tmp_path / "published/model.safetensors"
    save_file(load_file(path) | {"embed_tokens.weight": target.embedding.weight.bfloat16()}, path)
    assert torch.equal(tiny.trainer(target, recipe).drafter.embedding, target.embedding.weight)


@pytest.mark.parametrize(
    ("family", "table", "readers"),
    [
        ("eagle3", EMBEDDING, {"vllm", "llama.cpp"}),
        ("dflash", HEAD, {"vllm", "sglang", "llama.cpp"}),
        ("dflash2", HEAD, {"vllm", "llama.cpp"}),
        ("dflash", MASK, {"vllm", "sglang", "llama.cpp"}),
        ("dspark", MASK, {"llama.cpp"}),
    ],
)
def test_it_trains_with_its_table_only_for_the_engines_that_read_it(target, tmp_path, family, table, readers):
    recipe = publish(tmp_path / "published", target, family, table)
    for engine in ("vllm", "sglang", "llama.cpp"):
        draft = tiny.trainer(target, engines()[engine].adapt(recipe, target.pretrained, None)).drafter
        assert own_tables(draft.config) == ([table] if engine in readers else [])


def test_sglang_is_told_of_a_dflashs_own_head(target, tmp_path):
    started(publish(tmp_path / "published", target, "dflash", HEAD), target, tmp_path / "warm")
    assert tiny.read(tmp_path / "warm/config.json")["has_own_lm_head"] is True


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_mask_vector_stands_in_for_the_mask_tokens_row(target, tmp_path, is_bare):
    draft = tiny.trained(target, DflashRecipe(layers=1, depth=3, mask_token_id=63)).drafter
    expected = distributions(tiny.reloaded(draft, tmp_path, target), target)
    draft.layout = replace(draft.layout, mask_token=62)
    draft.save(tmp_path)
    vector = target.embedding.weight[63].clone()
    torch.save(vector[None] if is_bare else {"mask_token_id": 62, "embedding": vector}, tmp_path / MASK_FILE)
    assert_close(distributions(load_draft(str(tmp_path), target), target), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"mask_token_id": 3, "embedding": torch.ones(32)}, "is for the mask token 3"),
        ({"embedding": torch.ones(3, 32), "per_position": True}, "does not hold one vector"),
        (Sampling(), "does not hold one vector"),
        (None, "lacks its mask_embedding.pt"),
    ],
)
def test_a_wrong_or_lost_mask_vector_is_refused(target, tmp_path, content, message):
    started(publish(tmp_path / "published", target, "dflash", MASK), target, tmp_path / "warm")
    (tmp_path / "warm" / MASK_FILE).unlink()
    if content is not None:
        torch.save(content, tmp_path / "warm" / MASK_FILE)
    with pytest.raises(UserError, match=message):
        load_draft(str(tmp_path / "warm"), target)


def test_a_gguf_holds_the_mask_vector_in_its_embedding(target, tmp_path):
    init = publish(tmp_path / "published", target, "dflash", MASK).init
    traits = saved_traits(init, target.pretrained)
    expected = target.embedding.weight.clone()
    expected[traits.layout.mask_token] = torch.load(f"{init}/{MASK_FILE}")["embedding"]
    tensors = dict(GgufModel.from_draft(Pretrained(init), traits, target.pretrained).tensors())
    assert torch.equal(tensors["token_embd.weight"], expected)


@pytest.mark.parametrize("table", TABLES)
def test_both_exports_decode_as_the_published_draft(target, tmp_path, table):
    init = publish(tmp_path / "published", target, "dflash", table).init
    traits = saved_traits(init, target.pretrained)
    for name, write in {"native": write_flat, "speculators": partial(write_speculators, depth=3)}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, Pretrained(init), traits, target.pretrained)
        exported = load_draft(str(tmp_path / name), target)
        assert_close(distributions(exported, target), distributions(load_draft(init, target), target))


@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_an_engine_that_replaces_a_table_is_known_to(target, tmp_path, family):
    started(publish(tmp_path / "published", target, family, EMBEDDING), target, tmp_path / "warm")
    traits = saved_traits(str(tmp_path / "warm"), target.pretrained)
    for engine in ("vllm", "sglang", "llama.cpp"):
        ignored = engines()[engine].limits(traits, target.pretrained, 3).ignored
        assert ignored == (["the draft's own embed_tokens"] if engine == "sglang" else [])
