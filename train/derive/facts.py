"""Gathers the plain facts that a run's settings are derived from. None of them needs the target's weights."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch

from distill import UserError
from distill.data import BadRow
from distill.data.template.thinking import Thinking
from distill.drafters import decoder_settings
from distill.run import ranks
from distill.runtime import Runtime
from distill.targets.quantised import is_dequantised
from eval.inputs import Inputs

# A rule proposes keys, each with a value and a reason. It sees what the rules before it have derived.
Proposals = Iterator[tuple[str, Any, str]]

_QUANTISED_BITS = {"fp8": 8, "mxfp4": 4, "awq": 4, "gptq": 4}


@dataclass(frozen=True)
class Devices:
    is_gpu: bool
    memory_gb: float  # Of one GPU. A CPU's memory decides nothing.
    count: int = 1  # The replicas that train.
    has_bf16: bool = True  # Whether training multiplies in it.

    @classmethod
    def present(cls, runtime: Runtime) -> Self:
        """Describe this job's devices by the smallest, since all ranks have to derive the same values."""
        if runtime.device.type != "cuda":
            has_bf16 = all(ranks.gather(runtime.training_dtype == torch.bfloat16))
            return cls(is_gpu=False, memory_gb=0.0, count=ranks.replicas(), has_bf16=has_bf16)
        memory = min(ranks.gather(torch.cuda.mem_get_info(runtime.device)[1]))
        return cls(is_gpu=True, memory_gb=memory / 1e9, count=ranks.replicas())


@dataclass(frozen=True)
class Facts:
    """Holds what is known before any reply is written. Lengths are in tokens."""

    target: Any  # The config of its text model.
    devices: Devices
    weight_bytes: float = 2.0  # Of one weight in the target's layers, as this job would hold it.
    stored_weight_bytes: float = 2.0  # The same in its files, and so in an engine.
    context: int = 1 << 30
    thinks: bool = False  # Whether its replies begin with reasoning.
    has_images: bool = False  # Whether most prompts have one.
    prompts: int = 1  # For training.
    typical_prompt: int = 0
    longest_prompt: int = 0
    typical_reply: int | None = None  # Of those in the data: the median, and the 95th percentile.
    long_reply: int | None = None

    @classmethod
    def of(cls, inputs: Inputs, summary: Mapping[str, Any] | None = None, devices: Devices | None = None) -> Self:
        """Gather the facts of a job. `summary` is the content of data.json, once the prompts have been read."""
        config = inputs.config
        pretrained = inputs.pretrained
        summary = summary or {}
        lengths = summary.get("lengths") or {}
        prompts = lengths.get("prompts") or {}
        replies = lengths.get("replies") or {}
        tested = ((summary.get("eval") or {}).get("lengths") or {}).get("prompts") or {}
        devices = devices or Devices.present(inputs.runtime)
        quantisation = pretrained.quantisation
        place = "cuda" if devices.is_gpu else "cpu"
        is_plain = not quantisation or is_dequantised(quantisation, place, config.runtime.hub_kernels)
        plain = 4.0 if config.runtime.precision == "fp32" else 2.0
        return cls(
            target=pretrained.config,
            devices=devices,
            weight_bytes=plain if is_plain else _stored_bytes(quantisation),
            stored_weight_bytes=_stored_bytes(quantisation),
            context=pretrained.context_length,
            thinks=bool(summary) and _thinks(inputs),
            has_images=2 * summary.get("with_images", 0) > summary.get("kept", 0),
            # A dry run has none of the prompts that the target would write.
            prompts=summary.get("used", {}).get("training") or config.data.limit or 1,
            typical_prompt=prompts.get("median", 0),
            longest_prompt=max(prompts.get("max", 0), tested.get("max", 0)),
            typical_reply=replies.get("median"),
            long_reply=replies.get("p95"),
        )

    @property
    def width(self) -> int:
        return self.target.hidden_size

    @property
    def table_weights(self) -> int:
        """Return the weights of the target's embedding and head."""
        tables = 1 if getattr(self.target, "tie_word_embeddings", False) else 2
        return tables * self.target.vocab_size * self.width

    def layer_weights(self, *, active: bool = False) -> int:
        """Estimate the weights of all the target's layers, or with `active`, of those that one token uses."""
        settings = decoder_settings(self.target)
        if experts := self._first("num_experts", "num_local_experts", "n_routed_experts"):
            used = self._first("num_experts_per_tok") if active else experts
            size = self._first("moe_intermediate_size") or settings["intermediate_size"]
            settings["intermediate_size"] = size * (used or experts)
        return self.target.num_hidden_layers * weights_of_layer(settings)

    @property
    def target_bytes(self) -> float:
        return self.weight_bytes * self.layer_weights() + max(2.0, self.weight_bytes) * self.table_weights

    @property
    def served_bytes(self) -> float:
        return self.stored_weight_bytes * self.layer_weights() + 2.0 * self.table_weights

    def _first(self, *names: str) -> int | None:
        values = (getattr(self.target, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), None)


def weights_of_layer(settings: Mapping[str, Any]) -> int:
    """Return the weights of a Llama-style layer with these sizes."""
    heads = settings["num_attention_heads"] + settings["num_key_value_heads"]
    return settings["hidden_size"] * (2 * heads * settings["head_dim"] + 3 * settings["intermediate_size"])


def _stored_bytes(quantisation: Mapping[str, Any]) -> float:
    groups = (quantisation.get("config_groups") or {}).values()
    stated = [(group.get("weights") or {}).get("num_bits") for group in groups if isinstance(group, dict)]
    known = _QUANTISED_BITS.get(str(quantisation.get("quant_method")))
    bits = quantisation.get("bits") or max(filter(None, stated), default=known)
    return (bits or 16) / 8


def _thinks(inputs: Inputs) -> bool:
    """Return whether the chat template, with the run's arguments, leaves the model room to reason."""
    with suppress(BadRow, UserError):  # A plan on paper may have no tokenizer.
        template = inputs.renderer.template
        if template.tags:
            return not Thinking(template.tags, template.text_around_user()[1]).is_off
    return False
