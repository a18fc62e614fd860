"""Builds targets with random weights and random documents, for measurements that depend on sizes alone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from conf.schema import Config
from distill.batch import Document
from distill.runtime.device import Runtime
from distill.targets import Ends, Features, Pretrained, Target, linear_of
from distill.targets.outline import Outline
from eval.inputs import Inputs
from train.derive import with_placement, with_recipe
from train.derive.facts import Devices


class Weightless(Outline):
    """Names a folder that holds only a config.json, and builds its model with random weights on the device."""

    def load(self, dtype: Any = "auto", device: Any = "cpu", attention: str | None = None, *_: Any, **__: Any) -> Any:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype, attn_implementation=attention).eval()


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


def random_ends(pretrained: Pretrained, runtime: Runtime) -> Ends:
    """Build a target's embedding and head with random weights, as they are held beside a server."""
    shape = pretrained.config.vocab_size, pretrained.config.hidden_size
    embedding, head = (
        torch.empty(shape, dtype=runtime.dtype, device=runtime.device).normal_(0, 0.02) for _ in range(2)
    )
    return Ends(pretrained, runtime, torch.nn.Embedding.from_pretrained(embedding), head=linear_of(head))


def random_features(ends: Ends, taps: int) -> Callable[[Sequence[Document]], Features]:
    """Return a source of features that cost the device their room, and next to no time."""
    hidden = ends.config.hidden_size

    def draw(documents: Sequence[Document]) -> Features:
        size = sum(document.length for document in documents), (taps + 1) * hidden
        rows = torch.empty(size, dtype=ends.runtime.dtype, device=ends.runtime.device).normal_()
        return Features(*rows.split([taps * hidden, hidden], 1))

    return draw


def with_derived(config: Config, prompts: int, devices: Devices | None = None) -> Config:
    """Return the config with what a job derives for so many chat prompts of usual lengths, by default here."""
    lengths = {"median": 120, "max": config.data.max_prompt_tokens}
    summary = {"used": {"training": prompts}, "lengths": {"prompts": lengths}}
    return with_recipe(with_placement(Inputs(config), devices), summary, devices).config
