"""A target that is a LoRA adapter leads to a model that an engine can serve."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from peft import LoraConfig, get_peft_model

from distill.targets import Pretrained
from tests import served, tiny


@pytest.fixture(scope="module")
def tuned(runs, tmp_path_factory):
    """The folders of an adapter, of peft's own merge of it, and of a run for it."""
    folder = tmp_path_factory.mktemp("lora")
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(Pretrained(str(runs.target)).load(), lora)
    adapted.save_pretrained(folder / "adapter")
    adapted.merge_and_unload().save_pretrained(folder / "merged")
    places = f"target.model={folder / 'adapter'}", f"data.path={runs.data}", f"cache.dir={folder}"
    sizes = "data.limit=4 train.max_steps=1 select.evaluations=1 select.limit=1 eval.limit=2 eval.max_new_tokens=4"
    settings = f"{sizes} eval.depths=[2] drafter.taps=[1,3,5] runtime.device=cpu".split()
    served.draftsmith("distill", *places, *settings, f"run.dir={folder / 'run'}")
    return folder


def follow_the_card(command, folder, engine):
    """Run the card's commands up to the server's, and return that one."""
    text = re.search(rf"### {engine}\n\n```bash\n(.*?)\n```", Path(folder, "README.md").read_text(), re.S)[1]
    *exports, server = map(shlex.split, text.splitlines())
    for words in exports:
        command(*words[1:])
    return server


@pytest.mark.parametrize(("engine", "word"), [("vLLM", "serve"), ("SGLang", "--model-path")])
def test_the_card_serves_the_merged_model(command, runs, tuned, engine, word):
    server = follow_the_card(command, tuned / "run/best", engine)
    prompt = [1, 70, 80, 90]
    model = server[server.index(word) + 1]
    outputs = [tiny.generate(each, prompt, 16) for each in (model, tuned / "merged", runs.target)]
    assert outputs[0] == outputs[1] != outputs[2]
    assert Pretrained(model).base is None
    assert Pretrained(model).tokenizer.chat_template == tiny.TEMPLATE
    assert follow_the_card(None, "export/native", engine)[server.index(word) + 1] == str(Path(model).absolute())


def test_the_gguf_target_has_the_merged_weights(command, tuned):
    server = follow_the_card(command, tuned / "run/best", "llama.cpp")
    tensors = {each.name: each.data for each in GGUFReader(server[server.index("-m") + 1]).tensors}
    expected = Pretrained(str(tuned / "merged")).load().model.layers[0].mlp.down_proj.weight
    torch.testing.assert_close(torch.tensor(tensors["blk.0.ffn_down.weight"]), expected.detach())
