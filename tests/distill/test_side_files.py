"""A native head is found in whichever safetensors file of the target's folder it lies."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from distill.drafters.loading import extract_native, has_native
from distill.targets import Pretrained
from tests import architectures


@pytest.mark.parametrize("has_index", [False, True])
def test_a_head_beside_the_weights_equals_one_among_them(tmp_path, has_index):
    folder = architectures.save(tmp_path / "model", "qwen3_5_text")
    expected = load_file(f"{extract_native(Pretrained(str(folder)), tmp_path / 'first')}/model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    head = {name: weights.pop(name) for name in list(weights) if name.startswith("mtp.")}
    save_file(weights, folder / "model.safetensors")
    save_file({"lm_head.weight": torch.zeros(1)}, folder / "stale.safetensors")
    if has_index:
        index = {"weight_map": dict.fromkeys(weights, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert not has_native(Pretrained(str(folder)))

    save_file(head, folder / "mtp.safetensors")
    target = Pretrained(str(folder))
    assert has_native(target)
    torch.testing.assert_close(load_file(f"{extract_native(target, tmp_path / 'second')}/model.safetensors"), expected)
