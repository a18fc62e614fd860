"""Shards a target across several devices, with torch's tensor parallelism and the model's own plan for it."""

import math
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from distill import Finding, require
from distill.targets.pretrained import Pretrained, attention_sizes, layer_configs, text_decoder

_COLUMNS = ("colwise", "colwise_gather_output", "colwise_rep")
_ROWS = ("rowwise", "rowwise_split_input", "rowwise_rep")
_HOST_SECONDS = 2.6e-3  # That DTensor takes for each layer of a pass, as measured on a CPU with no collectives.


def slowness_finding(pretrained: Pretrained, shards: int) -> Finding:
    """Say how slowly a sharded target decodes, and what to use instead."""
    speed = 1 / (_HOST_SECONDS * pretrained.config.num_hidden_layers)
    fault = f"target.shards={shards} is slow: expect about {speed:.0f} tokens a second for each reply (modelled)."
    effect = "That is a fraction of an engine's speed, and every shard also repeats the draft's work."
    fix = "Unset it and set features.mode=engine, which starts vLLM for the replies and the features."
    return Finding("slow_shards", f"{fault} {effect} {fix}")


def sharding_plan(pretrained: Pretrained, shards: int) -> dict[str, str]:
    """Return how to shard the layers. The embedding and head stay whole, since drafts and the loss read their rows."""
    config = pretrained.config
    refusal = f"target.shards is {shards}, and {pretrained.name}"
    styles = (getattr(config, "base_model_tp_plan", None) or {}).items()
    plan = {name: style for name, style in styles if name.startswith("layers.") and not style.startswith("replicated")}
    known = plan and all(style in _COLUMNS + _ROWS and "experts" not in name for name, style in plan.items())
    require(known, f"{refusal} is no dense model with a plan for tensor parallelism. Use target.shards=1.")
    heads = math.gcd(*(attention_sizes(layer)[1] for layer in layer_configs(config)))
    require(heads % shards == 0, f"{refusal} has {heads} key-value heads. Use a divisor of that.")
    return plan


def shard(model: Any, pretrained: Pretrained, mesh: DeviceMesh) -> None:
    """Shard a model in place. It starts on the host, so that no device ever holds more than its part."""
    from torch.distributed.tensor import Replicate  # Slow to import.
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def parallel(style: str) -> Any:
        whole = None if style in ("colwise", "rowwise") else Replicate()
        return ColwiseParallel(output_layouts=whole) if style in _COLUMNS else RowwiseParallel(input_layouts=whole)

    plan = {name: parallel(style) for name, style in sharding_plan(pretrained, mesh.size()).items()}
    parallelize_module(text_decoder(model), mesh, plan, src_data_rank=None)
