"""Trains a small Llama on Python's own sources, so that a benchmark has a real target with no download."""

import json
import random
import sysconfig
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from distill.runtime import Runtime

_END = "<|end|>"
_PROMPT_TOKENS = 48


def sources(characters: int) -> list[str]:
    """Return files of the standard library in a fixed random order, up to about so many characters."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts)
    random.Random(0).shuffle(paths)
    texts = []
    total = 0
    while paths and total < characters:
        texts.append(paths.pop().read_text("utf-8", "replace")[:50_000])
        total += len(texts[-1])
    return texts


def write_target(
    folder: Path, texts: list[str], runtime: Runtime, seconds: float, batch: tuple[int, int], **sizes: int
) -> float:
    """Train for `seconds` on batches of [rows, tokens], save the model with its tokenizer, and return the last loss."""
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = [_END, "<|mask|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=sizes["vocab_size"], special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    tokens = torch.tensor(
        [token for each in backend.encode_batch(texts) for token in (*each.ids, 0)], device=runtime.device
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, bos_token_id=None, eos_token_id=0)).to(runtime.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    began = time.monotonic()
    done = 0.0
    while done < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * min(0.01 + done / 0.1, 1, (1 - done) / 0.5)
        starts = torch.randint(len(tokens) - batch[1], (batch[0], 1), device=runtime.device)
        rows = tokens[starts + torch.arange(batch[1], device=runtime.device)]
        with runtime.autocast():
            loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last = float(loss.detach())
        done = (time.monotonic() - began) / seconds
    model.to(runtime.dtype).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END).save_pretrained(folder)
    return last


def write_prompts(path: Path, texts: list[str], target: Path, count: int) -> Path:
    """Write prompts that are cut from `texts` at random places."""
    backend = Tokenizer.from_file(str(target / "tokenizer.json"))
    rng = random.Random(0)
    ids = [each.ids for each in backend.encode_batch(texts) if len(each.ids) > _PROMPT_TOKENS]
    cuts = ((own, rng.randrange(len(own) - _PROMPT_TOKENS)) for own in rng.choices(ids, list(map(len, ids)), k=count))
    path.write_text("".join(json.dumps({"prompt_ids": own[at : at + _PROMPT_TOKENS]}) + "\n" for own, at in cuts))
    return path
