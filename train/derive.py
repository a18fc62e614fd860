"""Derives the settings that the user has left unset, from plain facts. docs/results.md gives the evidence."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from conf.keys import set_values, unset_keys
from conf.schema import Config, Derived
from distill import log, require
from distill.drafters import TappedRecipe, decoder_settings
from distill.engines.division import CONCURRENCY, devices_per_server
from eval.inputs import Inputs
from train.facts import Devices, Facts, weights_of_layer
from train.workload import affordable_replies, best_epochs, expected_replies, is_short, typical_reply, writing_epochs

# A rule proposes keys, each with a value and a reason. It sees what the rules before it have derived.
Proposals = Iterator[tuple[str, Any, str]]

_LARGE_TARGET = 3e9  # Weights.
_TESTED_TOKENS = 1024
_FULL_DEVICE = 4096  # Tokens in a step, below which a GPU mostly waits for its launches.
# With no budget, few prompts get as many replies as take about so long to write and to learn.
_CPU_MINUTES = 8
_GPU_MINUTES = 30
_MOST_PER_PROMPT = 16
_SLIM_WIDTH = 1024  # On a CPU, a wider layer learns less in the same time than a slim one.
_MUON_BLOCK = 256
_CODE_CHANNELS = 512  # Of the keys, of which the copy heads get a third.
_USABLE = 0.88  # Of a GPU's memory. The rest is for fragments, graphs and the evaluations.
_AT_MOST = 0.95
_LEAST_ANCHORS = 128
_LONG_BLOCK = 16  # The rows that a round verifies: the anchor, and the proposal.
_FREE_ROWS = 128  # A GPU verifies so many in about the time of one, since it waits for the weights.

# Muon's best rate at this width, up to so many steps. `bench.derived` gave it, and its fall with the width.
_RATE = 0.006
_RATE_WIDTH = 576
_RATE_STEPS = 1700
_WIDTH_POWER = 0.6
_STEPS_POWER = 1 / 3  # It leads to the published rates of long runs.
_ADAMW_SHARE = 0.5
_WARM_SHARE = 0.15
_HIGHEST_WARM_RATE = 0.0002


def derive(config: Config, facts: Facts) -> Config:
    """Return the config with a value for each unset key. A run that has begun keeps those that it has."""
    rules = _reply_length, _epochs, _per_prompt, _batch, _block, _depth, _shape, _kv_heads, _norms, _optimiser, _rate
    learning = () if config.has_begun else rules
    config = _place(config, facts)
    for rule in (*learning, _micro_batches, _concurrency):
        config = _apply(rule, config, facts)
    return config


def with_placement(inputs: Inputs, devices: Devices | None = None) -> Inputs:
    """Return the inputs with the place of the target's layers, which has to be known before the prompts are read."""
    config = _place(inputs.config, Facts.of(inputs, devices=devices))
    is_moved = config.has_remote_layers != inputs.config.has_remote_layers
    return Inputs(config, ends_only=True) if is_moved else inputs.with_config(config)


def with_recipe(inputs: Inputs, summary: Mapping[str, Any], devices: Devices | None = None) -> Inputs:
    """Return the inputs with all derived settings. `summary` is the content of data.json."""
    return inputs.with_config(derive(inputs.config, Facts.of(inputs, summary, devices)))


def recipe_lines(config: Config) -> list[str]:
    """Return a line for each derived key: the override that would set it, and the reason."""
    return [
        f"{key}={str(value).lower().replace(' ', '')}: {reason}"
        for key, (value, reason) in sorted(config.derived.items())
    ]


def show_recipe(inputs: Inputs, summary: Mapping[str, Any]) -> None:
    """Log the derived settings, and warn of a batch that leaves GPUs idle."""
    config = inputs.config
    if config.derived:
        log.info("Derived settings, which any key that you set replaces:\n  %s", "\n  ".join(recipe_lines(config)))
    facts = Facts.of(inputs, summary)
    full = _full_batch(config, facts)
    if facts.devices.count > 1 and 2 * config.train.batch_size <= full:
        fault = f"{config.train.batch_size} replies a step leave {facts.devices.count} GPUs mostly idle"
        log.warning("Warning: %s. Use fewer GPUs, or with enough prompts, train.batch_size=%d.", fault, full)


def _apply(rule: Callable[[Config, Facts], Proposals], config: Config, facts: Facts) -> Config:
    """Take a rule's proposals for the keys that are unset, and that the draft's family has."""
    unset = unset_keys(config) - config.derived.keys()
    found = {key: Derived(value, reason) for key, value, reason in rule(config, facts) if key in unset}
    if not found:
        return config
    config = set_values(config, {key: each.value for key, each in found.items()})
    return replace(config, derived={**config.derived, **found})


def _place(config: Config, facts: Facts) -> Config:
    return _apply(_server_devices, _apply(_features, config, facts), facts)


def _features(config: Config, facts: Facts) -> Proposals:
    if config.has_begun or not facts.devices.is_gpu or config.target.shards > 1 or config.server.url:
        return
    memory = 1e9 * facts.devices.memory_gb
    needed = _resting_bytes(config, facts) + _step_bytes(config, facts, _LEAST_ANCHORS)
    if needed > _AT_MOST * memory and facts.target_bytes > memory / 2:  # Otherwise it is the draft that is too large.
        sizes = f"{facts.target_bytes / 1e9:.0f} GB leave no room to train on a GPU of {facts.devices.memory_gb:.0f} GB"
        fix = "Set train.minutes in place of run.minutes."
        require(not config.run.minutes, f"The target's {sizes}, so the job needs vLLM. {fix}")
        yield "features.mode", "engine", f"the target's {sizes}, so the job starts vLLM for it"


def _server_devices(config: Config, facts: Facts) -> Proposals:
    if config.features.mode == "engine":
        count = devices_per_server(facts.served_bytes, 1e9 * facts.devices.memory_gb) if facts.devices.is_gpu else 1
        yield "features.devices", count, f"a server needs room for {facts.served_bytes / 1e9:.0f} GB and a large batch"


def _writes_fast(config: Config, facts: Facts) -> bool:
    """Return whether a GPU writes the replies: this job's, or that of a server, as a large target's will be."""
    return facts.devices.is_gpu or (config.replies.source == "server" and facts.layer_weights() > _LARGE_TARGET)


def _wanted_reply(config: Config, facts: Facts) -> tuple[int, str]:
    """Return the limit on replies that the task asks for, whatever the context, and the reason."""
    usual, thinking, most = (2048, 4096, 8192) if _writes_fast(config, facts) else (256, 1024, 1024)
    length = max(config.eval.max_new_tokens, thinking if facts.thinks else usual)
    reason = "room for the model's reasoning" if facts.thinks else "room for a usual answer"
    if facts.long_reply and facts.long_reply > length:
        length = min(most, 1 << math.ceil(math.log2(facts.long_reply)))
        reason = f"95% of the replies in the data have up to {facts.long_reply} tokens"
    return length, reason


def _reply_length(config: Config, facts: Facts) -> Proposals:
    is_short_task = "eval.max_new_tokens" not in unset_keys(config) and config.eval.max_new_tokens < _TESTED_TOKENS
    if is_short_task or config.is_given("eval.max_new_tokens"):  # Training replies are then as long as the test's.
        return
    length, reason = _wanted_reply(config, facts)
    half = max(config.eval.max_new_tokens, facts.context // 2)
    if length > half:  # After a prompt that is longer than the rest, the context ends the reply.
        length = half
        reason = f"half of the context of {facts.context} tokens"
    if config.replies.source != "logged":  # A limit would cut those.
        yield "replies.max_new_tokens", length, reason
    tested = min(length, config.replies.max_new_tokens or length, _TESTED_TOKENS * (2 if facts.thinks else 1))
    room = max(config.eval.max_new_tokens, facts.context - facts.longest_prompt)  # The test has one limit for all.
    if tested > room:
        yield "eval.max_new_tokens", room, f"what the context leaves beside a prompt of {facts.longest_prompt} tokens"
    else:
        yield "eval.max_new_tokens", tested, "enough of a reply to time it"


def _epochs(config: Config, facts: Facts) -> Proposals:
    if config.run.minutes:
        writing = writing_epochs(config, facts)
        reason = f"a new reply costs about as much as {writing:.1f} more passes over an old one"
        yield "train.epochs", best_epochs(writing), reason


def _per_prompt(config: Config, facts: Facts) -> Proposals:
    train = config.train
    if not config.takes_variants or config.drafter.is_pretrained:
        return
    if config.run.minutes:  # The estimate is rough, and the budget stops the replies by the clock.
        count = math.ceil(2 * affordable_replies(config, facts, config.run.minutes) / facts.prompts)
        reason = "at most; run.minutes decides how many variants of the prompts get a reply"
    else:
        minutes = _GPU_MINUTES if facts.devices.is_gpu else _CPU_MINUTES
        replies = [affordable_replies(config, facts, minutes)]
        if train.minutes:
            replies.append(affordable_replies(config, facts, train.minutes, writes=False))
        if train.max_steps:
            replies.append(int(train.max_steps * train.batch_size / train.epochs))
        count = min(replies) // facts.prompts
        reason = f"a draft would memorise the replies to {facts.prompts:,} prompts, so variants of them get replies too"
    if count > 1:
        yield "replies.per_prompt", min(count, _MOST_PER_PROMPT), reason
    else:
        yield "replies.per_prompt", 1, "the prompts are enough for a run of this length"


def _full_batch(config: Config, facts: Facts) -> int:
    """Return the fewest replies in a step that keep every device busy."""
    length = facts.typical_prompt + typical_reply(config, facts)
    return facts.devices.count * (min(16, math.ceil(_FULL_DEVICE / length)) if facts.devices.is_gpu else 1)


def _batch(config: Config, facts: Facts) -> Proposals:
    replies = expected_replies(config, facts)
    size = min(512, max(8, 1 << max(0, round(math.log2(8 * (replies / 1100) ** 0.56)))))
    reason = f"it grows with about the square root of the {replies:,} replies"
    count = facts.devices.count
    busy = min(_full_batch(config, facts), max(count, int(config.train.epochs * replies / 200)))
    if busy > size:
        size = count * math.ceil(busy / count)
        reason = f"work for each of {count} devices, as far as 200 steps remain"
    yield "train.batch_size", size, reason
    if facts.devices.is_gpu and (config.drafter.layer_count > 1 or not is_short(config, facts)):
        yield "train.max_anchors", 512, "as in the published recipes, since neighbouring anchors teach much the same"


def _is_block(config: Config) -> bool:
    traits = config.drafter.family_traits
    return bool(traits and traits.parallel)


def _block(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if not _is_block(config) or recipe.is_pretrained or "eval.depths" not in unset_keys(config):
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


def _depth(config: Config, facts: Facts) -> Proposals:
    if _is_block(config):
        if config.drafter.depth > max(config.eval.depths):
            yield "eval.depths", config.eval.depths_up_to(config.drafter.depth), "up to the block's own depth"
        return
    final = config.drafter.deepening(max(config.eval.depths)).depth
    if not is_short(config, facts):
        yield "drafter.depth", final, "a long run trains as deep as it decodes"
    elif not config.drafter.is_pretrained:
        yield "drafter.depth", min(2, final), "a short run learns fastest from cheap, shallow steps"
        yield "drafter.deep_share", 0.4, "the deep steps that follow those"


def _shape(config: Config, facts: Facts) -> Proposals:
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
    if facts.width > _SLIM_WIDTH:
        reason = f"a slim layer, since a CPU trains one of width {facts.width} slowly"
        most = max(1, decoder_settings(facts.target)["num_attention_heads"] // 4)
        heads = math.lcm(math.gcd(1 << (most.bit_length() - 1), facts.width), getattr(recipe, "kv_heads", None) or 1)
        if not facts.width % heads:
            yield "drafter.heads", heads, reason
        yield "drafter.mlp_size", 256 * math.ceil(0.75 * facts.width / 256), reason


def _kv_heads(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if recipe.is_pretrained or getattr(recipe, "init_layer", None) is not None:
        return
    own = recipe.layer_settings(facts.target)
    heads = own["num_attention_heads"]
    theirs = decoder_settings(facts.target)["num_key_value_heads"]
    step = math.gcd(heads, theirs)
    enough = (n for n in range(step, heads, step) if not heads % n and n * own["head_dim"] >= _CODE_CHANNELS)
    count = min(own["num_key_value_heads"], next(enough, heads))
    share = count / (theirs * facts.target.num_hidden_layers)
    yield "drafter.kv_heads", count, f"the fewest that the attention needs; its cache adds {share:.0%} to the target's"


def _norms(config: Config, facts: Facts) -> Proposals:
    engine = config.serve.engine
    if engine in ("vllm", "sglang") and not config.drafter.is_pretrained:
        for key in ("drafter.fc_norm", "drafter.norm_output"):
            yield key, True, f"these norms help the deeper tokens, and {engine} serves them"


def _optimiser(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    is_new_and_short = not recipe.is_pretrained and is_short(config, facts)
    is_tuned = _is_block(config) or recipe.deepening(max(config.eval.depths)).share  # The families that were measured.
    # Muon's blocks learn as well in such a run. Others take them only where they save most.
    widest_whole = _MUON_BLOCK if is_new_and_short and is_tuned else _SLIM_WIDTH
    if not facts.devices.is_gpu and facts.width > widest_whole and config.train.optimizer == "muon":
        yield "train.muon_block", _MUON_BLOCK, "on a CPU, whole matrices of this width would take much of a step"
    if not is_new_and_short:
        return
    yield "train.weight_decay", 0.2, "a short run passes over few replies, and overfits"
    yield "train.decay", 0.7, "a short run gains from a long descent"
    if config.sampling.greedy:
        yield "train.greedy_temperature", 0.5, "greedy decoding asks only for the target's likeliest token"
    if is_tuned:
        yield "train.momentum", 0.8, "a short run's gradients change quickly"
        if type(config.objective).__module__.startswith("distill."):  # Nothing is added to a user's own loss.
            yield "train.state_weight", 2.5, "the target's state tells a short run more than its logits"


def _rate(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if type(recipe).default_lr is not TappedRecipe.default_lr:
        yield "train.lr", recipe.default_lr, "the family's own"
        return
    train = config.train
    steps = train.max_steps or math.ceil(train.epochs * expected_replies(config, facts) / train.batch_size)
    rate = _RATE * min(1, _RATE_WIDTH / facts.width) ** _WIDTH_POWER * min(1, _RATE_STEPS / steps) ** _STEPS_POWER
    reason = f"for width {facts.width} and about {steps:,} step{'s' if steps > 1 else ''}"
    if train.optimizer == "adamw":
        rate *= _ADAMW_SHARE
        reason += " of AdamW"
    if recipe.init and not recipe.lora_rank:  # An adapter starts from nothing.
        rate = min(_HIGHEST_WARM_RATE, _WARM_SHARE * rate)
        reason += ", and low enough to keep what drafter.init has learnt"
    yield "train.lr", float(f"{rate:.2g}"), reason


def _resting_bytes(config: Config, facts: Facts) -> float:
    """Estimate what a GPU holds between steps: the target, and the draft's training state."""
    recipe = config.drafter
    target = 2 * facts.table_weights if config.has_remote_layers else facts.target_bytes / config.target.shards
    weights = recipe.layer_count * weights_of_layer(recipe.layer_settings(facts.target)) + 5 * facts.width**2
    # In fp32: the weights, their gradients and the moments. Then a copy in bf16, and the update's own tensors.
    state: float = weights * (20 if config.train.optimizer == "adamw" else 16)
    if config.distributed.fsdp:  # Each rank still gathers the weights in bf16, and their gradients.
        state = 6 * weights + state / facts.devices.count
    head = 6 * facts.width * min(recipe.vocab_size or 0, facts.target.vocab_size)
    return target + state + head


def _step_bytes(config: Config, facts: Facts, anchors: int) -> float:
    """Estimate the activations and the logits of a micro-batch with so many anchors, in bytes."""
    recipe = config.drafter
    own = recipe.layer_settings(facts.target)
    row = 20 * facts.width + 12 * own["intermediate_size"] + 24 * own["num_attention_heads"] * own["head_dim"]
    tokens = _tokens_beside(anchors) * (1 if isinstance(recipe, TappedRecipe) else recipe.layer_count)
    rows = anchors * (recipe.depth + 1) * recipe.layer_count
    return (tokens + rows) * row + 20 * _chunk_beside(anchors) * facts.target.vocab_size


def _tokens_beside(anchors: int) -> int:
    return min(8192, 4 * anchors)


def _chunk_beside(anchors: int) -> int:
    return min(2048, anchors)


def _micro_batches(config: Config, facts: Facts) -> Proposals:
    if not facts.devices.is_gpu:
        return
    room = _USABLE * 1e9 * facts.devices.memory_gb - _resting_bytes(config, facts)
    anchors = 4096 if config.drafter.depth <= 3 else 2048
    while anchors > _LEAST_ANCHORS and _step_bytes(config, facts, anchors) > room:
        anchors //= 2
    needed = _step_bytes(config, facts, anchors)
    reason = f"a micro-batch takes about {needed / 1e9:.0f} of the {max(0, room) / 1e9:.0f} GB that are left"
    yield "train.micro_batch_anchors", anchors, reason
    yield "train.micro_batch_tokens", _tokens_beside(anchors), "the context of those anchors"
    yield "train.chunk", _chunk_beside(anchors), "the rows whose logits fit beside them"


def _concurrency(config: Config, facts: Facts) -> Proposals:
    has_few_slots = config.serve.engine == "llama.cpp" and not config.has_remote_layers
    if config.features.mode == "engine" and facts.devices.is_gpu:
        yield "server.concurrency", CONCURRENCY, "each of the job's own servers writes fastest with a full batch"
    elif config.replies.source == "server" and _writes_fast(config, facts) and not has_few_slots:
        yield "server.concurrency", CONCURRENCY // 4, "a server on GPUs needs a large batch, and may have other users"
