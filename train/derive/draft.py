"""Derives the draft's depth and shape."""

import math

from conf.keys import unset_keys
from conf.schema import Config
from distill.drafters import TappedRecipe, decoder_settings
from train.derive.facts import Facts, Proposals
from train.derive.workload import expected_replies, is_short, typical_reply

SLIM_WIDTH = 1024  # On a CPU, a wider layer learns less in the same time than a slim one.
_CODE_CHANNELS = 512  # Of the keys, of which the copy heads get a third.
_LONG_BLOCK = 16  # The rows that a round verifies: the anchor, and the proposal.
_FREE_ROWS = 128  # A GPU verifies so many in about the time of one, since it waits for the weights.


def is_block(config: Config) -> bool:
    traits = config.drafter.family_traits
    return bool(traits and traits.parallel)


def choose_block(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if not is_block(config) or recipe.is_pretrained or "eval.depths" not in unset_keys(config):
        return
    # A long block doubles the draft's share of training, and under a budget, twice the data is worth about as much.
    has_time = facts.devices.is_gpu and not (config.run.minutes or config.train.minutes or is_short(config, facts))
    is_dense = facts.layer_weights(active=True) == facts.layer_weights()  # Each further row would wake more experts.
    is_free = (
        is_dense and config.serve.engine != "llama.cpp" and _LONG_BLOCK * min(config.serve.concurrency) <= _FREE_ROWS
    )
    if has_time and is_free and (getattr(recipe, "window", None) or math.inf) > _LONG_BLOCK:
        reason = f"a GPU verifies {_LONG_BLOCK} rows almost for free at a low concurrency; selection may draft fewer"
        yield "drafter.depth", _LONG_BLOCK - 1, reason


def choose_depth(config: Config, facts: Facts) -> Proposals:
    if is_block(config):
        if config.drafter.depth > max(config.eval.depths):
            yield "eval.depths", config.eval.depths_up_to(config.drafter.depth), "up to the block's own depth"
        return
    final = config.drafter.deepening(max(config.eval.depths)).depth
    if not is_short(config, facts):
        yield "drafter.depth", final, "a long run trains as deep as it decodes"
    elif not config.drafter.is_pretrained:
        yield "drafter.depth", min(2, final), "a short run learns fastest from cheap, shallow steps"
        yield "drafter.deep_share", 0.4, "the deep steps that follow those"


def choose_shape(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if not isinstance(recipe, TappedRecipe) or recipe.init or not is_short(config, facts):
        return
    if recipe.taps is None and config.features.mode != "server":  # The user's server was started with its taps.
        yield "drafter.late_taps", True, "a short run learns faster from states near the target's output"
    if facts.devices.is_gpu:
        return
    tokens = expected_replies(config, facts) * typical_reply(config, facts)
    size = 1024 * max(4, math.ceil(6.5 * math.sqrt(tokens) / 1024))  # The distinct tokens grow so, by Heaps' law.
    if size < facts.target.vocab_size:
        yield "drafter.vocab_size", size, f"what about {tokens:,} reply tokens can teach; a CPU pays for each row"
    if recipe.init_layer is not None:
        return
    yield "drafter.layers", 1, "a short run on a CPU learns fastest with one"
    if facts.width > SLIM_WIDTH:
        reason = f"a slim layer, since a CPU trains one of width {facts.width} slowly"
        most = max(1, decoder_settings(facts.target)["num_attention_heads"] // 4)
        heads = math.lcm(math.gcd(1 << (most.bit_length() - 1), facts.width), getattr(recipe, "kv_heads", None) or 1)
        if not facts.width % heads:
            yield "drafter.heads", heads, reason
        yield "drafter.mlp_size", 256 * math.ceil(0.75 * facts.width / 256), reason


def choose_kv_heads(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if recipe.is_pretrained or getattr(recipe, "init_layer", None) is not None:
        return
    own = recipe.layer_settings(facts.target)
    heads = own["num_attention_heads"]
    theirs = decoder_settings(facts.target)["num_key_value_heads"]
    step = math.gcd(heads, theirs)
    enough = (n for n in range(step, heads, step) if not heads % n and n * own["head_dim"] >= _CODE_CHANNELS)
    count = min(own["num_key_value_heads"], next(enough, heads))
    share = recipe.layer_count * count / (theirs * facts.target.num_hidden_layers)
    yield "drafter.kv_heads", count, f"the fewest that the attention needs; its cache adds {share:.0%} to the target's"


def choose_norms(config: Config, facts: Facts) -> Proposals:
    engine = config.serve.engine
    if engine in ("vllm", "sglang") and not config.drafter.is_pretrained:
        for key in ("drafter.fc_norm", "drafter.norm_output"):
            yield key, True, f"these norms help the deeper tokens, and {engine} serves them"
