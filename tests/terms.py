"""A tiny model that reads bytes, as a grammar needs, and LoRA adapters for it."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests import tiny

MERGES = [("a", "b"), ("c", "d"), ('"', ":"), ("{", '"'), ('"', "}")]
TEMPLATE = "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def save_byte_model(folder):
    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tiny.save_model(folder, tokens=len(words))
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return folder


def save_adapter(folder, base, seed, **settings):
    torch.manual_seed(seed)
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder
