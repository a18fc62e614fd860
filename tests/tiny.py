"""Tiny random models, and the steps that many tests share."""

import json
import random
import weakref
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from conf.schema import TrainConfig
from distill.drafters.base import Corpus
from distill.drafters.block import Dflash2Recipe, DflashRecipe, DsparkRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3, Eagle3Recipe
from distill.drafters.eagle3.config import Eagle3Layout
from distill.drafters.layers import decoder_settings
from distill.drafters.lm import LmRecipe
from distill.drafters.loading import load_draft
from distill.objectives.base import Teacher
from distill.objectives.divergences import ForwardKl
from distill.objectives.loss import Loss
from distill.runtime.cpu import compiled
from distill.runtime.device import Runtime
from distill.sampling import Sampling
from distill.targets import Pretrained, Target
from distill.targets.generation import ReplyWriter
from train.data.features import TargetFeatures
from train.step import Trainer

STOP = 2
GREEDY = Sampling()
_WRITTEN = weakref.WeakKeyDictionary()
TEMPLATE = "<s> {% for m in messages %}{{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}w3{% endif %}"


class VariantRecipe(Eagle3Recipe):
    """EAGLE-3 as others publish it: every norm variant, four taps, a window, and a Qwen3 layer."""

    def feature_layers(self, target):
        return 0, 1, 2, 3

    def new(self, target, corpus):
        config = Qwen3Config(**decoder_settings(target.config), num_hidden_layers=1, vocab_size=target.vocab_size)
        config.sliding_window = 12
        config.layer_types = ["sliding_attention"]
        layout = Eagle3Layout((0, 1, 2, 3), True, True, True, True)
        draft = Eagle3(config, target, layout, torch.arange(target.vocab_size)).to(target.runtime.device)
        draft.calibrate(corpus, new=True)
        draft.lm_head.weight.data.copy_(target.head_weight)
        return draft


class WindowedRecipe(DsparkRecipe):
    """A block drafter as others publish it: a causal layer with a window, beside a full one."""

    def new(self, target, corpus):
        draft = super().new(target, corpus)
        draft.config.use_sliding_window = True
        draft.config.sliding_window = 6
        draft.config.layer_types[0] = "sliding_attention"
        draft.causal[0] = True
        return draft


RECIPES = {
    "eagle3": Eagle3Recipe(vocab_size=40),
    "eagle3-variants": VariantRecipe(),
    "dflash": DflashRecipe(layers=2, depth=3),
    "dflash2": Dflash2Recipe(layers=2, depth=3, vocab_size=40, conv_group_size=8, selector_rank=8),
    "dspark": DsparkRecipe(layers=2, depth=3, vocab_size=40, markov_rank=8),
    "dspark-window": WindowedRecipe(layers=2, depth=3, markov_rank=8, confidence=False),
    "dspine": DspineRecipe(layers=2, depth=3, transfer_dim=24, message_dim=8),
    "lm": LmRecipe(layers=2, depth=3),
    "lm-reduced-lora": LmRecipe(layers=2, depth=2, vocab_size=40, lora_rank=4),
}
_CPU = Runtime.choose("cpu")
HAS_INT16 = _CPU.kernels == "native" and compiled.require_library().has_int16()
ROUNDED = ["bf16"] * _CPU.has_bf16_kernels + ["int16"] * HAS_INT16  # The products that this CPU's kernels offer.


def smooth(recipe):
    """A block recipe whose loss falls from the start and follows its weights closely.

    Written heads and bigrams already know so few replies, and the loss jumps as a label joins a slot's candidates.
    """
    if not isinstance(recipe, DflashRecipe):
        return recipe
    candidates = {name: recipe.vocab_size or 64 for name in vars(recipe) if name.endswith("top_k")}
    return replace(recipe, copy_heads=False, **candidates)


def randomised(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start at 1 or 0, where ignoring them would pass.
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_model(folder, kind="llama", tokens=64, seed=0, word="w", template=TEMPLATE, **settings):
    """A setting of `...` is left to the model's own default."""
    sizes = {
        "vocab_size": tokens,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": STOP,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    settings = {key: value for key, value in (sizes | settings).items() if value is not ...}
    randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))).save_pretrained(folder)
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"{word}{i}": i for i in range(3, tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special).save_pretrained(folder)
    return folder


def save_sure_model(folder):
    """A model whose logits spread about as widely as a trained one's."""
    path = save_model(folder) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": 4 * weights["lm_head.weight"]}, path, {"format": "pt"})
    return folder


def load_target(folder, kernels="auto", stops=False, device="cpu", general=False, **runtime):
    target = Target(Pretrained(str(folder)), Runtime.choose(device, kernels=kernels, **runtime), general=general)
    if not stops:
        target.stop_tokens = frozenset()
    return target


def prompts(count, tokens=64, seed=0):
    rng = random.Random(seed)
    return [(1, 5, 4, *rng.choices(range(3, tokens), k=rng.randint(2, 9))) for _ in range(count)]


def write_prompts(path, count, seed=0):
    rows = [{"prompt": " ".join(f"w{token}" for token in prompt[3:])} for prompt in prompts(count, seed=seed)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_ids(path, count):
    """For the models whose tokenizer transformers rebuilds from their type, and so reads none of our words."""
    return write_rows(path, [{"prompt_ids": prompt} for prompt in prompts(count, tokens=60)])


def generate(folder, prompt, length, stop=None, loader=AutoModelForCausalLM):
    """Stock greedy `generate` in fp32."""
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.generation_config.eos_token_id = stop
    tokens = torch.tensor([prompt])
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=length, do_sample=False)
    return output[0, len(prompt) :].tolist()


def corpus(target, recipe, count=6, length=14, sampling=GREEDY):
    written = _WRITTEN.setdefault(target, {})
    key = (count, length, repr(sampling), target.stop_tokens)
    if key not in written:
        writer = ReplyWriter(target, sampling, length)
        written[key] = [document for document, _ in writer.write(prompts(count, target.vocab_size))]
    return Corpus(list(written[key]), TargetFeatures(target, recipe.feature_layers(target.pretrained)))


def trainer(target, recipe, data=None, sampling=GREEDY, objective=None, lr=1e-2, **settings):
    data = data or corpus(target, recipe, sampling=sampling)
    torch.manual_seed(0)
    drafter = recipe.build(target, data)
    config = TrainConfig(**{"max_steps": 8, "batch_size": 3} | settings)
    teacher = Teacher(target, drafter.vocabulary, sampling, greedy_temperature=config.greedy_temperature)
    return Trainer(
        drafter, Loss(objective or ForwardKl(), teacher, recipe.depth, chunk=config.chunk), data, config, lr=lr, seed=0
    )


def trained(target, recipe, **settings):
    result = trainer(target, recipe, **settings)
    for step in range(result.steps):
        result.step(step)
    return result


def reloaded(drafter, folder, target):
    folder.mkdir(exist_ok=True)
    drafter.save(folder)
    return load_draft(str(folder), target)


def read(path):
    text = Path(path).read_text()
    return [json.loads(line) for line in text.splitlines()] if str(path).endswith("l") else json.loads(text)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
