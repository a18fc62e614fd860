"""Describes transformers' own assisted generation: what it serves, and the code that loads a draft for it."""

from collections.abc import Iterator
from typing import ClassVar

from distill.drafters import Traits
from distill.drafters.tables import TABLES
from distill.engines import rules
from distill.engines.base import Engine
from distill.engines.launch import Deployment, Instructions
from distill.engines.rules import Family
from distill.targets import Pretrained

_STANDALONE = """\
from transformers import AutoModelForCausalLM

target = AutoModelForCausalLM.from_pretrained({target})
draft = AutoModelForCausalLM.from_pretrained({draft!r}).to(target.device)
draft.generation_config.update(num_assistant_tokens={depth}, assistant_confidence_threshold=0)
options = {{"assistant_model": draft}}
# target.generate(**inputs, **options)"""
_DFLASH = """\
from transformers import AutoModelForCausalLM, MuseGlimmerAssistantModel

target = AutoModelForCausalLM.from_pretrained({target})
names = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
draft = MuseGlimmerAssistantModel.from_pretrained({draft!r}, key_mapping=names, block_size={width}).to(target.device)
options = {{"assistant_model": draft, "speculation_type": "dflash"}}
# target.generate(**inputs, **options)"""


def _refuse_gemma(draft: Traits, target: Pretrained) -> Iterator[str]:
    if target.config.model_type.startswith("gemma"):
        yield "dflash on a Gemma, whose embedding it would scale; use drafter=lm"


def _ignore_causality(draft: Traits, depth: int) -> Iterator[str]:
    if any(rules.causal_layers(draft)):
        yield "that layers of the block are causal"


class Transformers(Engine):
    name = "transformers"
    title = "transformers"
    position = 4
    families: ClassVar = {
        "dflash": Family(
            "dflash",
            refuses=(rules.refuse_reduced, _refuse_gemma),
            ignores=(rules.ignore_depths_past_block, _ignore_causality),
            shared_tables=TABLES,
        ),
        "lm": Family("assistant", ignores=(rules.ignore_reduced,)),
    }

    def instructions(self, deployment: Deployment) -> Instructions:
        """Return Python that ends with the `options` to pass to `target.generate`."""
        target = deployment.target
        arguments = [repr(target.name)]
        if target.revision:
            arguments.append(f"revision={target.revision!r}")
        if target.trust_remote_code:
            arguments.append("trust_remote_code=True")
        arguments.append(f"dtype={deployment.dtype!r}")
        template = _DFLASH if deployment.draft.family == "dflash" else _STANDALONE
        depth = deployment.depth
        code = template.format(target=", ".join(arguments), draft=deployment.place, depth=depth, width=depth + 1)
        return Instructions(code, language="python")


ENGINE = Transformers()
