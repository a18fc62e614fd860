"""Untrained drafts of every shape that an engine has to read, in both layouts, and the commands that serve them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from distill.drafters import saved_traits, vocabulary_maps
from distill.drafters.block import DflashRecipe
from distill.engines import engines
from distill.engines.launch import Deployment
from distill.formats.layouts import write_flat, write_speculators
from distill.targets import Pretrained
from tests import tiny

DEPTH = 3


class MixedDflash(DflashRecipe):
    """DFlash as it is published for Gemma 4: a causal layer with a window, beside a full one."""

    def new(self, target, corpus):
        draft = super().new(target, corpus)
        draft.config.use_sliding_window = True
        draft.config.sliding_window = 12
        draft.config.layer_types[0] = "sliding_attention"
        draft.causal[0] = True
        return draft


def save(folder, target, recipe):
    """Save a new draft as a run would. Its norms and heads are random, so that each tensor can be told apart."""
    torch.manual_seed(0)
    draft = recipe.build(target, tiny.corpus(target, recipe, count=2, length=6))
    for parameter in draft.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    folder.mkdir(parents=True)
    draft.save(folder)
    target.pretrained.copy_tokenizer(folder)
    return folder


def export(draft, target, form):
    folder = draft.with_name(f"{draft.name}-{form}")
    folder.mkdir(exist_ok=True)
    pretrained = Pretrained(str(draft))
    traits = saved_traits(str(draft), target)
    if form == "speculators":
        write_speculators(folder, pretrained, traits, target, depth=DEPTH)
    else:
        write_flat(folder, pretrained, traits, target)
    target.copy_tokenizer(folder)
    return folder


def as_first_saved(folder):
    """Give an EAGLE-3 the vocabulary maps and the ids for SGLang that version 0.1.0 always wrote."""
    config = tiny.read(folder / "config.json")
    key = "eagle_aux_hidden_state_layer_ids"
    config["eagle_config"] = {key: [tap - 1 for tap in config[key]]}
    Path(folder, "config.json").write_text(json.dumps(config))
    maps = vocabulary_maps(torch.arange(config["vocab_size"]), config["vocab_size"])
    save_file(maps | load_file(folder / "model.safetensors"), folder / "model.safetensors", {"format": "pt"})
    return folder


def instructions(engine, draft, target, **options):
    """What the card of the draft in this folder says for an engine."""
    traits = saved_traits(str(draft), target)
    deployment = Deployment(traits, target, place=str(draft), depth=DEPTH, folder=draft, **options)
    return engines()[engine].instructions(deployment)


def value_of(flag, words):
    return words[words.index(flag) + 1]
