"""Runs a draft that vLLM has loaded through vLLM's own forward pass. Plain torch stands in for its compiled kernels."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


class PlainAttention:
    """Stands in for one layer's kernel and cache, for a single sequence."""

    def __init__(self, attention):
        self.layer = attention.attn
        self.causal = getattr(attention, "causal", True)
        self.keys = self.values = torch.empty(0, self.layer.num_kv_heads, self.layer.head_size)
        self.layer.forward = self.attend
        self.layer.impl.do_kv_cache_update = lambda layer, keys, values, cache, slots: self.store(keys, values)

    def store(self, keys, values):
        self.keys = torch.cat([self.keys, keys.reshape(-1, *self.keys.shape[1:])])
        self.values = torch.cat([self.values, values.reshape(-1, *self.values.shape[1:])])

    def attend(self, queries, keys, values):
        self.store(keys, values)
        places = torch.arange(len(self.keys))
        distance = places[-len(queries) :, None] - places
        seen = (distance >= (0 if self.causal else -len(places))) & (distance < (self.layer.sliding_window or 1e9))
        heads = (x.transpose(0, 1) for x in (queries.unflatten(1, (-1, self.layer.head_size)), self.keys, self.values))
        mixed = F.scaled_dot_product_attention(*heads, seen, scale=self.layer.impl.scale, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)


def rms_norm(out, x, weight, eps):
    """A stack of weights has one for each index of the first dimension."""
    weight = weight[:, None, None] if weight.ndim == 2 else weight
    out.copy_(weight * F.rms_norm(x, x.shape[-1:], eps=eps))


def rotary_embedding(positions, queries, keys, head_size, cache, is_neox):
    turned, _ = RotaryEmbedding.forward_static(positions, queries, keys, head_size, cache.shape[-1], cache, is_neox)
    queries.copy_(turned)


@torch.no_grad()
def propose(model, speculator, inputs):
    """Draft greedily after the `tokens` of `inputs`, which also holds the target's `taps`, `embedding` and `head`."""
    for name, module in model.named_modules():
        if isinstance(module, CustomOp):
            module.forward = module.forward_native
        elif isinstance(module, LinearBase) or module is model.lm_head:
            module.cpu_linear = F.linear
        elif name.endswith("self_attn"):
            PlainAttention(module)
    tables = {"embed_tokens": (model.model.embed_tokens, "embedding"), "lm_head": (model.lm_head, "head")}
    for name, (module, shared) in tables.items():
        if not getattr(model, f"has_own_{name}", False):
            module.weight[: len(inputs[shared])] = inputs[shared]
    depth = speculator.speculative_config.num_speculative_tokens
    with mock.patch.multiple(_custom_ops, rms_norm=rms_norm, rotary_embedding=rotary_embedding):
        context = model.combine_hidden_states(inputs["taps"])
        if hasattr(model, "compute_candidates"):
            return walk_a_block(model, speculator, inputs["tokens"], context, depth)
        return grow_a_chain(model, inputs["tokens"], context, depth)


def walk_a_block(model, speculator, tokens, context, depth):
    """Let the speculator build its table. Its walk is a Triton kernel, which takes the best of each row in turn."""
    positions = torch.arange(len(context) + 1 + depth)
    model.process_weights_after_loading()
    model.precompute_and_store_context_kv(context, positions[: len(context)], positions[: len(context)])
    block = F.pad(tokens[-1:], (0, depth), value=model.model.mask_token_id)
    output = model(block, positions[len(context) :])
    speculator.model = model
    speculator.num_speculative_steps = depth
    speculator.num_query_per_req = 1 + depth
    speculator.sample_indices = torch.arange(1, 1 + depth)
    speculator.input_buffers = SimpleNamespace(input_ids=block)
    speculator.top_k = model.config.dflash_config[speculator._candidate_top_k_key]
    (candidates,), (table,) = speculator._prepare_candidates(output, 1)
    drafted = []
    chosen = 0
    for offered, scores in zip(candidates, table, strict=True):
        chosen = scores[chosen].argmax()
        drafted.append(offered[chosen])
    states = torch.cat(output, -1) if isinstance(output, tuple) else output
    return {"states": states[1:], "candidates": candidates, "table": table, "tokens": torch.stack(drafted)}


def grow_a_chain(model, tokens, hidden, depth):
    tokens = tokens[1:]
    positions = torch.arange(len(tokens))
    steps = []
    for _ in range(depth):
        states, hidden = (each[-1:] for each in model(tokens, positions, hidden))
        logits = model.compute_logits(states)
        tokens = logits.argmax(-1)
        positions = positions[-1:] + 1
        steps.append({"states": states, "logits": logits, "tokens": tokens})
    return {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
