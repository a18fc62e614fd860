"""A target that is an adapter computes what peft computes with it unmerged, whatever it does to the token tables."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distill import UserError
from distill.drafters.lm.model import load_model
from distill.formats.merged import write_merged
from distill.targets import Pretrained
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLES = ["embed_tokens", "lm_head"]
TOKENS = torch.tensor([[1, 9, 59, 30, 5]])


def save_adapter(folder, tied=False, size=64, **settings):
    """Save a LoRA with random weights for a base that is resized to `size`, and return it as peft runs it."""
    model = Pretrained(str(tiny.save_model(folder / "base", tie_word_embeddings=tied))).load()
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(r=4, **{"target_modules": ["v_proj"]} | settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.15 * torch.randn_like(weight)
    adapted.save_pretrained(folder / "adapter")
    return adapted.eval()


@torch.no_grad()
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": TABLES, "size": 67},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": TABLES, "size": 67},
        {"trainable_token_indices": [9, 66], "size": 67},
        {"size": 67},
        {"size": 60},
    ],
    ids=str,
)
def test_the_merged_model_and_its_export_equal_the_adapter(tmp_path, tied, settings):
    adapted = save_adapter(tmp_path, tied, **settings)
    tokens = torch.cat([TOKENS, torch.tensor([[adapted.config.vocab_size - 1]])], 1)
    adapter = Pretrained(str(tmp_path / "adapter"))
    write_merged(tmp_path / "merged", adapter)
    for source in (adapter, Pretrained(str(tmp_path / "merged"))):
        assert source.config.vocab_size == adapted.config.vocab_size
        assert_close(source.load()(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=1e-4)


def test_tables_that_an_adapter_leaves_alone_stay_tied(tmp_path):
    save_adapter(tmp_path, tied=True)
    model = Pretrained(str(tmp_path / "adapter")).load()
    assert model.config.tie_word_embeddings
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_a_tensor_with_no_place_in_the_base_is_still_refused(tmp_path):
    save_adapter(tmp_path, size=67, modules_to_save=TABLES)
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file(load_file(path) | {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 32)}, path)
    with pytest.raises(UserError, match="has no place for"):
        Pretrained(str(tmp_path / "adapter")).load()


def test_a_draft_that_is_cut_from_an_adapter_can_be_trained(tmp_path):
    save_adapter(tmp_path)
    target = tiny.load_target(tmp_path / "adapter")
    assert all(weight.requires_grad for weight in load_model(target.pretrained, target, layers=1).parameters())
