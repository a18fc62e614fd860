"""Derives how long the replies are, how many there are, and how many a server writes at once."""

import math

from conf.keys import unset_keys
from conf.schema import Config
from distill.engines.division import CONCURRENCY
from train.derive.facts import Facts, Proposals
from train.derive.workload import affordable_replies, best_epochs, learns_anew, writing_epochs

_LARGE_TARGET = 3e9  # Weights.
_TESTED_TOKENS = 1024
# With no budget, few prompts get as many replies as take about so long to write and to learn.
_CPU_MINUTES = 10
_GPU_MINUTES = 30
_MOST_PER_PROMPT = 20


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


def choose_length(config: Config, facts: Facts) -> Proposals:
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


def choose_epochs(config: Config, facts: Facts) -> Proposals:
    if config.run.minutes:
        writing = writing_epochs(config, facts)
        reason = f"a new reply costs about as much as {writing:.1f} more passes over an old one"
        yield "train.epochs", best_epochs(writing), reason


def choose_per_prompt(config: Config, facts: Facts) -> Proposals:
    train = config.train
    if not config.takes_variants or not learns_anew(config) or facts.has_images:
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


def choose_concurrency(config: Config, facts: Facts) -> Proposals:
    has_few_slots = config.serve.engine == "llama.cpp" and not config.has_remote_layers
    if config.features.mode == "engine" and facts.devices.is_gpu:
        yield "server.concurrency", CONCURRENCY, "each of the job's own servers writes fastest with a full batch"
    elif config.replies.source == "server" and _writes_fast(config, facts) and not has_few_slots:
        yield "server.concurrency", CONCURRENCY // 4, "a server on GPUs needs a large batch, and may have other users"
