"""Builds targets with random weights and random documents, for measurements that depend on sizes alone."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from distill.batch import Document
from distill.runtime.device import Runtime
from distill.targets import Ends, Pretrained, Target


def random_target(folder: Path, runtime: Runtime, **sizes: Any) -> Target:
    """Build a random Qwen3 target of the given sizes, with Qwen3's vocabulary size unless told otherwise."""
    config = AutoConfig.for_model("qwen3", **{"vocab_size": 151936, "max_position_embeddings": 40960} | sizes)
    with runtime.device:
        AutoModelForCausalLM.from_config(config, dtype=runtime.dtype).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(folder)
    return Target(Pretrained(str(folder)), runtime)


def random_document(target: Ends, prompt: int, reply: int) -> Document:
    tokens = tuple(torch.randint(target.vocab_size, (prompt + reply,)).tolist())
    return Document(tokens[:prompt], tokens[prompt:])
