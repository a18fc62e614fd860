"""Derives what a GPU's memory decides: where the target's layers run, and the size of a micro-batch."""

from conf.schema import Config
from distill import require
from distill.drafters import TappedRecipe
from distill.engines.division import devices_per_server
from train.derive.facts import Facts, Proposals, weights_of_layer

_USABLE = 0.88  # Of a GPU's memory. The rest is for fragments, graphs and the evaluations.
_AT_MOST = 0.95
_LEAST_ANCHORS = 128


def choose_features(config: Config, facts: Facts) -> Proposals:
    if config.has_begun or not facts.devices.is_gpu or config.target.shards > 1 or config.server.url:
        return
    memory = 1e9 * facts.devices.memory_gb
    needed = _resting_bytes(config, facts) + _step_bytes(config, facts, _LEAST_ANCHORS)
    if needed > _AT_MOST * memory and facts.target_bytes > memory / 2:  # Otherwise it is the draft that is too large.
        sizes = f"{facts.target_bytes / 1e9:.0f} GB leave no room to train on a GPU of {facts.devices.memory_gb:.0f} GB"
        fix = "Set train.minutes in place of run.minutes."
        require(not config.run.minutes, f"The target's {sizes}, so the job needs vLLM. {fix}")
        yield "features.mode", "engine", f"the target's {sizes}, so the job starts vLLM for it"


def choose_server_devices(config: Config, facts: Facts) -> Proposals:
    if config.features.mode == "engine":
        count = devices_per_server(facts.served_bytes, 1e9 * facts.devices.memory_gb) if facts.devices.is_gpu else 1
        yield "features.devices", count, f"a server needs room for {facts.served_bytes / 1e9:.0f} GB and a large batch"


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


def choose_micro_batches(config: Config, facts: Facts) -> Proposals:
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
