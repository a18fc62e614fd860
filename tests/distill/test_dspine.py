"""What DSpine has beyond the contract in test_drafters.py. tests/engines/test_forward.py holds it against vLLM."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distill import Document, UserError
from distill.drafters import Corpus, load_draft, planned_traits, saved_traits
from distill.drafters.block import DflashRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.block.dspine.injection import fit_transfer_space
from distill.engines import engines
from distill.targets import Pretrained
from tests import exports, jobs, tiny
from tests.distill.test_own_tables import distributions

RECIPE = tiny.RECIPES["dspine"]
BRIDGE = "selected_prefix_bridge."


def as_published(folder, fields=None, tensors=None):
    """Rewrite a saved draft as DSpine's authors publish theirs, with other `fields` or `tensors` if given."""
    config = tiny.read(folder / "config.json")
    own = config["dflash_config"]
    layers = range(config["num_hidden_layers"])
    top_k = own["transition_top_k"]
    bridge = {"code_size": own["transfer_dim"], "rank": own["message_dim"], "eps": 1e-6, "kappa": 10.0}
    settings = {
        "code_bridge": bridge,
        "feature_layers": [layer + 1 for layer in layers],
        "feature_teacher_layers": [1],
        "feature_write_mode": "independent",
        "feature_writes": True,
        "last_write_refine": {"head_topk": top_k, "kind": "exact_sender", "version": 1, "weight": 1.0},
        "terminal": False,
    }
    nested = {key: own[key] for key in ("mask_token_id", "target_layer_ids")} | {"draft_block_causal": True}
    config["dflash_config"] = nested | {f"selected_prefix_{key}": value for key, value in settings.items()}
    config["dflash_config"] |= fields or {}
    config["code_bridge_second_pass"] = {"first_exact": layers[-1], "head_topk": top_k, "mode": "serial_table"}
    del config["is_causal"]
    (folder / "config.json").write_text(json.dumps(config))

    stored = load_file(folder / "model.safetensors")
    reads, writes = ([stored.pop(f"injection.{kind}.{i}.weight") for i in layers] for kind in ("readouts", "writes"))
    renamed = {
        "codebook": stored.pop("transfer_codebook"),
        "early_read_weights": torch.stack(reads[:-1]),
        "read_weight": reads[-1],
        "feature_write_weights": torch.stack(writes),
        "prev.weight": stored.pop("injection.message.weight"),
        "gate.weight": stored.pop("injection.receiver_gate.weight"),
        "gate.bias": stored.pop("injection.gate_bias"),
        "predecessor_gate.weight": stored.pop("injection.predecessor_gate.weight"),
        "out.weight": torch.zeros(bridge["code_size"], bridge["rank"]),
        "independent_write_version": torch.tensor(1),
        "terminal_disabled_version": torch.tensor(1),
    } | (tensors or {})
    stored |= {BRIDGE + name: tensor for name, tensor in renamed.items()}
    save_file(stored | {"last_write_refine_version": torch.tensor(1)}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def folder(target, tmp_path):
    return exports.save(tmp_path / "draft", target, RECIPE)


def proposed(folder, target):
    return distributions(load_draft(str(folder), target), target)


def test_the_second_score_of_the_first_slot_is_its_own_and_later_ones_hear_the_chosen_token(target, folder):
    draft = RECIPE.family.load(Pretrained(str(folder)), target)
    tokens = torch.tensor([[9, 5, 5]])
    blocks = torch.randn(1, 3, 32)
    anchor = draft.injection.length * draft.transfer_codebook[tokens[:, 0]]
    written = draft.injection(-1, blocks, anchor)
    states = torch.cat([draft.norm(written), blocks], -1)[0, 1:]
    own = draft.own_logits(states).topk(16)

    first, second = draft.logits(states, torch.tensor([9, 20])).gather(1, own.indices)
    assert torch.equal(written[:, 0], blocks[:, 0])
    assert_close(first, own.values[0])
    assert not torch.allclose(second, draft.logits(states[1], torch.tensor(21))[own.indices[1]], atol=1e-3)


def test_codes_have_unit_length_and_lose_what_all_rows_of_the_head_share():
    torch.manual_seed(0)
    head = torch.randn(300, 32) * torch.logspace(0, -1, 32) + 0.5
    directions, codes = fit_transfer_space(head, 24)
    assert_close(directions @ directions.T, torch.eye(24))
    assert_close(codes.norm(dim=1), torch.ones(300))
    likeness = [(rows @ rows.T).triu(1).abs().mean() for rows in (codes, F.normalize(head))]
    assert likeness[0] < likeness[1] / 2


@torch.no_grad()
def test_an_untrained_draft_favours_the_token_that_followed_the_chosen_one_in_the_replies(target):
    cycle = tuple(range(10, 20))
    recipe = DspineRecipe(layers=1, depth=3, transition_top_k=64)
    documents = [Document((1, 5, token), 2 * cycle) for token in range(20, 50)]
    torch.manual_seed(0)
    draft = recipe.build(target, Corpus(documents, tiny.corpus(target, recipe).features))
    scores = draft.logits(torch.randn(64).expand(10, -1), torch.tensor(cycle))[:, cycle]
    assert (scores - scores.mean(0)).argmax(1).tolist() == [*range(1, 10), 0]


def test_it_is_saved_in_vllms_layout_and_its_codebook_does_not_train(target, tmp_path):
    draft = tiny.trained(target, replace(RECIPE, taps=[1, 3], mask_token_id=9, copy_heads=False), max_steps=2).drafter
    draft.save(tmp_path)
    config = tiny.read(tmp_path / "config.json")
    sizes = {"transfer_dim": 24, "message_dim": 8, "transition_top_k": 16, "transfer_space_eps": 1e-6}
    assert config["dflash_config"] == {"mask_token_id": 9, "target_layer_ids": [0, 2], "causal": True} | sizes
    tensors = load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors["transfer_codebook"], fit_transfer_space(target.head_weight, 24)[1])
    assert all(tensors[f"injection.writes.{layer}.weight"].any() for layer in range(2))


def test_the_authors_draft_decodes_the_same_and_is_exported_for_any_depth(target, folder):
    expected = proposed(folder, target)
    ours = tiny.read(folder / "config.json"), load_file(folder / "model.safetensors").keys()
    assert exports.instructions("vllm", folder, target.pretrained).export is None
    as_published(folder)
    assert torch.equal(proposed(folder, target), expected)
    assert exports.instructions("vllm", folder, target.pretrained).export == "native"

    flat, nested = (exports.export(folder, target.pretrained, form) for form in ("native", "speculators"))
    assert (tiny.read(flat / "config.json"), load_file(flat / "model.safetensors").keys()) == ours
    assert exports.instructions("vllm", nested, target.pretrained).export is None
    assert torch.equal(proposed(nested, target), expected)


def test_speculators_own_draft_is_causal_whatever_it_says_of_sliding_layers(target, folder):
    nested = exports.export(folder, target.pretrained, "speculators")
    config = tiny.read(nested / "config.json") | {"block_size": 4, "sliding_window_non_causal": True}
    del config["transformer_layer_config"]["is_causal"], config["transformer_layer_config"]["block_size"]
    (nested / "config.json").write_text(json.dumps(config))
    tensors = load_file(nested / "model.safetensors")
    tensors["transfer_embeddings"] = tensors.pop("transfer_codebook")
    save_file(tensors, nested / "model.safetensors")
    assert torch.equal(proposed(nested, target), proposed(folder, target))
    assert exports.instructions("vllm", nested, target.pretrained).export == "native"


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"fields": {"selected_prefix_feature_layers": [2]}}, "uses other writes"),
        ({"fields": {"selected_prefix_terminal": True}}, "uses selected_prefix_terminal"),
        ({"fields": {"draft_block_causal": False}}, "uses attention to later slots"),
        ({"fields": {"selected_prefix_last_write_refine": {}}}, "uses another choice"),
        ({"fields": {"selected_prefix_code_bridge": {"rank": 8}}}, "lacks transfer_dim"),
        ({"fields": {"sample_from_anchor": True}}, "uses sample_from_anchor"),
        ({"tensors": {"out.weight": torch.ones(24, 8)}}, "uses a terminal projection"),
        ({"tensors": {"independent_write_version": torch.tensor(2)}}, "independent_write_version that is not"),
        ({"tensors": {"feature_write_weights": torch.ones(1, 32, 8)}}, "misshapen tensors: injection.writes.1"),
    ],
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(target, folder, change, text):
    with pytest.raises(UserError, match=text):
        load_draft(str(as_published(folder, **change)), target)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_from_a_dflash_it_starts_with_the_same_proposals_and_trains_the_injection(target, tmp_path, lora_rank):
    init = exports.save(tmp_path / "dflash", target, DflashRecipe(layers=2, depth=3))
    recipe = DspineRecipe(init=str(init), depth=3, message_dim=8, transition_top_k=64, lora_rank=lora_rank)
    assert engines()["vllm"].method(planned_traits(recipe, target.pretrained)) == "dflash"
    trainer = tiny.trainer(target, recipe)
    started = tiny.reloaded(trainer.drafter, tmp_path / "start", target)
    assert_close(distributions(started, target), proposed(init, target))
    assert started.layout.sizes.transfer_dim == 32

    for step in range(3):
        trainer.step(step)
    trainer.drafter.save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert all(tensors[name].any() for name in ("injection.writes.0.weight", "injection.gate_bias"))
    with pytest.raises(UserError, match="only causal dspine"):
        saved_traits(str(tmp_path), target.pretrained).to_speculators()


@pytest.mark.parametrize(
    ("start", "recipe", "text"),
    [
        ("dspine", DflashRecipe(), "not of the chosen family"),
        ("dflash2", DspineRecipe(), "not of the chosen family"),
        ("dspark", DspineRecipe(), "Set drafter=dspark"),
        (None, DspineRecipe(transfer_dim=33), "at most the hidden size, 32"),
        (None, DspineRecipe(transition_top_k=65), "at most the draft's 64 tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_weights_load(target, tmp_path, start, recipe, text):
    init = start and str(exports.save(tmp_path / "draft", target, tiny.RECIPES[start]))
    with pytest.raises(UserError, match=text):
        replace(recipe, init=init).feature_layers(target.pretrained)


@pytest.mark.slow
def test_a_job_resumes_and_its_card_and_export_name_the_engine_that_serves_it(command, small_job, tmp_path):
    job = "distill", *small_job, "drafter=dspine", "drafter.layers=2", "drafter.message_dim=8", "serve.engine=vllm"
    command(*job, "run.dir=whole")
    jobs.interrupt(command, 3, *job, "run.dir=run")
    command(*job, "run.dir=run")
    assert_close(*(load_file(f"{run}/best/model.safetensors") for run in ("whole", "run")))

    card = (tmp_path / "run/best/README.md").read_text()
    assert '"method": "dflash"' in card
    assert "vLLM 0.36 or later" in card
    assert card.count("the dspine family") == 3
    with pytest.raises(SystemExit, match=r"llama.cpp cannot serve the dspine family.* With format=native, vllm serves"):
        command("export", "draft=run", "format=gguf")
