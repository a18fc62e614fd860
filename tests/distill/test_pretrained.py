"""What is read from a target's files beside its weights."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from distill import UserError
from distill.drafters.eagle3 import Eagle3Recipe
from distill.formats.gguf_tokenizer import tokenizer_metadata
from distill.targets import Pretrained, require_supported
from tests import tiny
from train import prepare


@pytest.fixture
def prepared(command, small_job, monkeypatch):
    def run(*overrides):
        found = []
        monkeypatch.setattr(prepare, "show_documents", lambda documents, _: found.extend(documents))
        command("prepare", *small_job, "target.model=target", *overrides)
        return found

    return run


@pytest.mark.parametrize("has_defaults", [True, False])
def test_replies_stop_at_the_tokenizers_eos_though_the_config_names_another(prepared, has_defaults):
    folder = tiny.save_model(Path("target"), eos_token_id=60)
    if not has_defaults:
        (folder / "generation_config.json").unlink()
    replies = [document.reply for document in prepared("sampling.temperature=2", "eval.max_new_tokens=80")]
    assert {2, 60} <= {reply[-1] for reply in replies}
    assert not any({2, 60} & {*reply[:-1]} for reply in replies)


def test_a_template_that_ends_turns_with_no_stop_token_is_warned_of(prepared, caplog):
    tiny.save_model(Path("target"), template=tiny.TEMPLATE.replace("</s>", "<s>"))
    prepared("dry_run=true")
    assert "ends a reply with <s>, which is no stop token" in caplog.text


def test_a_template_in_a_json_file_is_used(prepared):
    tiny.save_model(Path("target"), template=None)
    Path("target/chat_template.json").write_text(json.dumps({"chat_template": "w9 {{ messages[0].content }}"}))
    assert prepared("dry_run=true")[0].prompt[0] == 9
    named = [{"name": "default", "template": "w8 {{ messages[0].content }}"}]
    Path("own.json").write_text(json.dumps({"chat_template": named}), "utf-8-sig")
    assert prepared("dry_run=true", "data.template=own.json")[0].prompt[0] == 8


def test_a_quantised_target_is_refused_wherever_that_is_declared(tmp_path):
    declared = {"quant_method": "modelopt"}
    AutoConfig.for_model("gemma3", quantization_config=declared).save_pretrained(tmp_path / "wrapper")
    AutoConfig.for_model("llama").save_pretrained(tmp_path / "modelopt")
    (tmp_path / "modelopt/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    for name in ("wrapper", "modelopt"):
        with pytest.raises(UserError, match="is quantised"):
            require_supported(Pretrained(str(tmp_path / name)))


def test_a_target_whose_layers_differ_in_size_trains_a_draft(tmp_path):
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
    kinds = ["sliding_attention", "full_attention"] * 2
    target = tiny.load_target(tiny.save_model(tmp_path, "gemma4_text", layer_types=kinds, **sizes))
    assert target.cache_bytes(1) == 2 * 2 * (16 + 32 + 16 + 32) * 4
    trainer = tiny.trainer(target, Eagle3Recipe(), batch_size=6)
    losses = [trainer.step(step)["train/loss"] for step in range(4)]
    assert losses[-1] < losses[0]


def test_gguf_scores_follow_the_merges_and_not_the_ids(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["▁▁", "▁", "a", "▁a"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "▁")], byte_fallback=True))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    scores = tokenizer_metadata(Pretrained(str(tmp_path)), 4)["tokenizer.ggml.scores"]
    assert scores[vocabulary["▁a"]] > scores[vocabulary["▁▁"]]
