"""Loads a model's embedding, last norm and head, and none of its layers."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

from distill import UserError, digest, file_digest, require
from distill.runtime import Runtime
from distill.targets.ends import Ends, after_head, linear_of
from distill.targets.pretrained import Pretrained, text_decoder

_PREFIX = r"(?:(?:model|language_model|text_model|backbone|transformer)\.)*"
_ENDS = re.compile(rf"{_PREFIX}(?!.*\.\d+\.)\w+\.\w+")
PARTIAL = "ends-"  # Begins a fingerprint that covers only the files with these tensors.
NO_LAYERS = "This needs the target's layers, which features.mode=server and features.mode=engine leave in the server."


@dataclass(frozen=True)
class PartialCheckpoint(Pretrained):
    """Names a checkpoint of which only the files with the embedding, the last norm and the head are opened."""

    @cached_property
    def fingerprint(self) -> str:
        shards = (self.base or self).shards
        files = sorted({file for name, file in shards.items() if _ENDS.fullmatch(name)})
        if self.base or len(files) == len(set(shards.values())):
            return super().fingerprint
        names = "config.json", "model.safetensors.index.json", *files
        return PARTIAL + digest([file_digest(path) for path in map(self.file, names) if path])

    def load(self, *arguments: Any, **options: Any) -> Any:
        raise UserError(NO_LAYERS)


def load_ends(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any, torch.nn.Linear]:
    """Return the embedding, the last norm and the head."""
    require(not pretrained.base, f"{pretrained.name} is an adapter. Merge it, and serve and name the merged model.")
    with pretrained.reading(), torch.device("meta"):
        decoder = AutoModel.from_config(pretrained.config, trust_remote_code=pretrained.trust_remote_code)
    named = {child: name for name, child in decoder.named_children()}
    norms = [child for child in named if "Norm" in type(child).__name__]
    require(norms, f"{pretrained.name} has no last norm that is known here, so its features cannot come from a server.")
    embedding = decoder.get_input_embeddings()
    norm = norms[-1]

    def read(name: str) -> torch.Tensor | None:
        if not (stored := next((each for each in pretrained.shards if re.fullmatch(_PREFIX + name, each)), None)):
            return None
        with pretrained.reading(), safe_open(Path(str(pretrained.file(pretrained.shards[stored]))), "pt") as file:
            tensor = file.get_tensor(stored)
        require(tensor.is_floating_point() and tensor.itemsize > 1, f"In {pretrained.name}, {stored} is quantised.")
        return tensor.to(device, dtype, copy=True)

    for module in (embedding, norm):
        tensors = {name: read(f"{named[module]}.{name}") for name in module.state_dict()}
        require(
            all(each is not None for each in tensors.values()),
            f"{pretrained.name} has no plain weights for its {named[module]}.",
        )
        module.load_state_dict(tensors, assign=True)
        module.requires_grad_(False)
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (pretrained.config, pretrained.whole_config))
    head = read("lm_head.weight")
    require(head is not None or is_tied, f"{pretrained.name} has no plain weights for its lm_head.")
    return embedding, norm, linear_of(embedding.weight if head is None else head, read("lm_head.bias"))


def open_ends(pretrained: Pretrained, runtime: Runtime) -> Ends:
    """Load what training needs of a target whose layers are in a server."""
    embedding, norm, head = load_ends(pretrained, runtime.dtype, runtime.device)
    return Ends(pretrained, runtime, embedding, head=head, factor=logit_factor(pretrained.config), norm=norm)


class _States(tuple[torch.Tensor]):
    """Stands for the output of any decoder: its final states, and None for all else."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


@torch.no_grad()
def logit_factor(config: Any) -> float:
    """Return the constant by which a model scales its logits besides `after_head`, from its code with no layers run."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return 1.0
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    one = torch.ones(1, 1, 1)
    text_decoder(model).forward = lambda *_, **__: _States([one])
    model.set_output_embeddings(linear_of(one[0], None))
    return float(model(one[0].long()).logits / after_head(config, one))
