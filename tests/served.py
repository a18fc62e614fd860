"""A tiny target that the engines accept, partly trained drafts for it, and the counts that they must reproduce."""

import json
import random
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from distill.drafters.loading import load_draft
from distill.drafters.proposal import Shape
from distill.sampling import Sampler
from draftsmith import cli
from eval.decode import Decoding
from tests import architectures, tiny

DEPTH = 3
LENGTH = 32
WORDS = ["the", "draft", "target", "reads", "writes", "a", "token", "twice", "slowly", "now", "17", "never"]
_PARTIAL = {"partial_rotary_factor": 0.5}
_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # vLLM's CPU kernels take no other size.
_SETTINGS = {
    "mtp": "train.lr=0.003 eval.native=false",
    "eagle3": "drafter.taps=[1,3,5] drafter.vocab_size=200",
    "eagle3_slim": "drafter.taps=[1,3,5] drafter.vocab_size=200 drafter.heads=2 drafter.mlp_size=96",
    "dflash": "drafter.taps=[2,4] drafter.layers=2",
    "dflash_small": "drafter.taps=[2,4] drafter.vocab_size=null",
    # llama.cpp takes at most 10 candidates at this hidden size.
    "dflash2": "drafter.taps=[2,4] drafter.layers=2 drafter.selector_rank=32 drafter.selector_top_k=8",
    "dflash2_small": "drafter.taps=[2,4] drafter.vocab_size=200 drafter.selector_top_k=4 drafter.conv_kernel_size=3",
    "dspark": "drafter.taps=[2,4] drafter.layers=2 drafter.vocab_size=200 drafter.markov_rank=32",
    "lm": "drafter.layers=3 train.lr=0.003",
}


def draftsmith(*arguments):
    with mock.patch.object(sys, "argv", ["draftsmith", *map(str, arguments)]):
        cli.main()


def save_target(folder, kind="llama", settings=None, mixing_share=0.3, **scaling):
    """Its RoPE is scaled, its heads are grouped and its replies sometimes end, since exports can lose each of those."""
    rope = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 6}
    rope = rope if kind == "llama" else {"rope_type": "default", "rope_theta": 5e4} | scaling
    if kind in architectures.CURRENT:
        own = {"rope_parameters": rope | _PARTIAL, "num_hidden_layers": 8} | _DELTA if kind.startswith("qwen") else {}
        architectures.save(folder, kind, tokens=288, initializer_range=0.06, seed=1, **sizes | own | (settings or {}))
    else:
        tiny.save_model(folder, kind, tokens=288, initializer_range=0.06, rope_parameters=rope, seed=1, **sizes)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<unk>", "<s>", "</s>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=288, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    names |= {"pad_token": "<unk>"} if kind in architectures.CURRENT else {}  # Or Qwen's class adds its own.
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.TEMPLATE, **names).save_pretrained(folder)
    # Few tokens make it learnable, and llama.cpp refuses a reply that is no UTF-8.
    weights = load_file(folder / "model.safetensors")
    spoken = [tiny.STOP, *range(67, 91)]
    weights["lm_head.weight"][sorted({*range(288)} - {*spoken})] = 0
    if kind in architectures.CURRENT:  # At full strength, random recurrent layers leave a draft nothing to learn.
        mixing = [name for name in weights if re.search(r"(out|o)_proj", name) and not name.startswith("mtp")]
        weights |= {name: mixing_share * weights[name] for name in mixing}
        weights["lm_head.weight"][tiny.STOP] = 0
    else:
        weights["lm_head.weight"][tiny.STOP] *= 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class Runs(dict):
    """A finished run per family, trained when it is first asked for."""

    def __init__(self, folder, kind="llama", mixing_share=0.3, **settings):
        self.folder = folder
        self.target = save_target(folder / "the target", kind, settings, mixing_share)
        rng = random.Random(0)
        rows = [{"prompt": " ".join(rng.choices(WORDS, k=rng.randint(3, 7)))} for _ in range(60)]
        self.data = tiny.write_rows(folder / "prompts.jsonl", rows)

    def overrides(self, family):
        settings = (
            f"drafter={family} {_SETTINGS[family]} drafter.depth={DEPTH} eval.depths=[{DEPTH}] train.max_steps=60 "
            f"eval.max_new_tokens={LENGTH} eval.lookup=false train.greedy_temperature=0.1 select.evaluations=1 "
            "select.limit=1 runtime.device=cpu runtime.training_precision=fp32"
        )
        return [f"target.model={self.target}", f"data.path={self.data}", f"cache.dir={self.folder}", *settings.split()]

    def __missing__(self, family):
        run = self[family] = self.folder / f"{family} run"
        draftsmith("distill", *self.overrides(family), f"run.dir={run}")
        return run


class Counts(NamedTuple):
    output: list[int]
    steps: int
    accepted: int  # Of the tokens in the output.
    uncut: int  # With those past its end.


def prompts(run):
    return [tuple(sample["prompt_ids"]) for sample in tiny.read(run / "samples.jsonl")]


def expected(run, model):
    """By our loop, with the last round as deep as the others, which is how the engines draft it."""
    target = tiny.load_target(model)
    counts = []
    draft = load_draft(str(run), target)
    for prompt in prompts(run):
        decoding = Decoding(target, prompt, Sampler(tiny.GREEDY), draft)
        result = decoding.result
        while len(result.output_ids) < LENGTH and tiny.STOP not in result.output_ids:
            decoding.round(Shape(DEPTH))
        output = result.output_ids[:LENGTH]
        output = output[: output.index(tiny.STOP) + 1] if tiny.STOP in output else output
        steps = len(result.rounds)
        uncut = sum(result.accepted)
        counts.append(Counts(output, steps, uncut - max(0, len(result.output_ids) - len(output) - 1), uncut))
    rate = sum(count.uncut for count in counts) / (DEPTH * sum(count.steps for count in counts))
    assert 0.1 < rate < 0.9, "A draft that is always or never accepted would hide a fault."
    return counts


def with_a_wrong_tap(run, folder):
    """A copy whose last tap is one too low."""
    shutil.copytree(run / "best", folder)
    config = tiny.read(folder / "config.json")
    for holder in (config, config.get("eagle_config", {}), config.get("dflash_config", {})):
        for key in {"eagle_aux_hidden_state_layer_ids", "target_layer_ids"} & holder.keys():
            holder[key][-1] -= 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_a_wrong_part(run, folder, ending):
    """A copy of a run in which the tensors whose names have this ending are multiplied by -3."""
    path = shutil.copytree(run, folder) / "best/model.safetensors"
    tensors = {name: (-3 if name.endswith(ending) else 1) * tensor for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    (folder / "report.json").unlink()  # Beside it, changed weights with this head's rows of zeros look damaged.
    return folder


def with_a_window(run, folder, **fields):
    """A copy of a run whose draft sees only the last few tokens."""
    shutil.copytree(run, folder)
    config = tiny.read(folder / "best/config.json")
    window = {"layer_types": ["sliding_attention"] * config["num_hidden_layers"], "use_sliding_window": True}
    (folder / "best/config.json").write_text(json.dumps(config | window | {"sliding_window": 8} | fields))
    return folder


def from_card(folder, engine):
    """The last command, or the code, that a model card gives for an engine."""
    language, text = re.search(
        rf"### {engine}\n\n```(\w+)\n(.*?)\n```", Path(folder, "README.md").read_text(), re.S
    ).groups()
    return text if language == "python" else shlex.split(text.splitlines()[-1])
