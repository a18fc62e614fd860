"""Fills in what each piece of a job costs on GPUs on paper."""

import gc
from dataclasses import dataclass, replace

from conf.schema import Config
from distill import Document, Sampling
from distill.targets import Pretrained
from distill.targets.quantised import is_dequantised
from eval.costs import RoundCosts, loop_costs
from eval.judges.engine import engine_seconds
from train.data.features import token_bytes
from train.forecast import EngineSeconds, JobCosts, StepCost
from train.paper.cluster import Roles
from train.paper.device import PaperBench, PaperTarget, ReplayedCaches, on_paper
from train.paper.engine import PaperServer
from train.paper.gpus import HOST_BYTES, Gpu
from train.paper.training import blank_corpus, paper_step, worst_peak
from train.paper.weights import WeightBytes, count_weights
from train.timing import TypicalWork, job_costs


@dataclass(frozen=True)
class Documents:
    """Describes a job's data by a few documents."""

    trained: Document  # A typical one, like `tested`.
    tested: Document
    count: int  # Of training replies.
    longest_prompt: int
    longest_reply: int


def paper_costs(
    config: Config, pretrained: Pretrained, documents: Documents, *, gpu: Gpu, roles: Roles
) -> tuple[JobCosts, EngineSeconds]:
    """Return the costs of a job whose settings are all derived, and the forecast of an engine's tuning and test."""
    shards = config.target.shards
    with on_paper(config, gpu) as runtime:
        target = PaperTarget(pretrained, runtime, shards=shards, general=config.target.general_path)
        weights = count_weights(target, pretrained.quantisation)
        runtime.meter.add(_held_layers(config, pretrained, weights) - weights.plain)
        target_bytes = runtime.meter.live
        server = PaperServer.of(target, weights, documents.trained, devices=roles.server_devices, shards=shards)
        step = paper_step(config, target, documents.trained, replicas=roles.replicas)
        worst = worst_peak(config, target, (documents.longest_prompt, documents.longest_reply), replicas=roles.replicas)
        step = replace(step, peak_bytes=max(step.peak_bytes, worst))
        if config.has_remote_layers:
            costs = _served_costs(config, target, documents, server=server, step=step, roles=roles)
        else:
            rounds = _round_costs(config, target, documents.tested)
            work = TypicalWork(documents.trained, documents.tested, documents.count, step=step, rounds=rounds)
            work = replace(work, target_bytes=target_bytes, longest_prompt=documents.longest_prompt)
            gc.collect()  # The writer takes its share of the memory that the target alone leaves.
            costs = job_costs(config, target, replace(work, replicas=roles.replicas))
            costs = replace(costs, keeping=documents.trained.length * costs.token_bytes / HOST_BYTES)
    if config.replies.source == "server":
        writing = server.reply_seconds(documents.trained, config.server.concurrency) / roles.writers
        costs = replace(costs, writing=writing)
    longest = documents.longest_prompt + config.eval.max_new_tokens
    serving = server.least_bytes(longest, roles.devices) + costs.step.draft_bytes
    costs = replace(costs, memory_bytes={**costs.memory_bytes, "engine": serving})
    pace = server.pace(documents.tested)
    return costs, lambda sizes: engine_seconds(sizes, pace) if sizes.serve.launch else 0.0


def _held_layers(config: Config, pretrained: Pretrained, weights: WeightBytes) -> int:
    """Return the bytes of the target's layers that a rank holds."""
    if config.has_remote_layers:
        return 0
    is_plain = is_dequantised(pretrained.quantisation, "cuda", config.runtime.hub_kernels)
    return (weights.plain if is_plain else weights.stored) // config.target.shards


def _round_costs(config: Config, target: PaperTarget, document: Document) -> RoundCosts:
    corpus = blank_corpus(target, [document], config.drafter.feature_layers(target.pretrained))
    draft = config.drafter.for_resuming().build(target, corpus).prepare_for_inference()
    draft.caches = ReplayedCaches(target.runtime)
    bench = PaperBench(target, Sampling(), config.eval.max_new_tokens)
    return loop_costs(bench, draft, config.eval.depths[-1:], document=document, repeats=1)


def _served_costs(
    config: Config, target: PaperTarget, documents: Documents, *, server: PaperServer, step: StepCost, roles: Roles
) -> JobCosts:
    """Return the costs where servers have the target's layers, and drafts are judged by replay."""
    trained = documents.trained
    is_ours = config.features.mode == "engine"
    serving = server.least_bytes(documents.longest_prompt + documents.longest_reply, roles.devices) if is_ours else 0
    # Where no GPU is left for the ranks, one would have to hold both.
    training = serving + step.peak_bytes if roles.fault else max(serving, step.peak_bytes)
    taps = [*config.drafter.feature_layers(target.pretrained), *config.features.taps]
    size = token_bytes(taps, target.config.hidden_size)
    return JobCosts(
        document=trained,
        writing=0.0,
        reading=max(server.prefill_seconds(trained.length), trained.length * size / HOST_BYTES / roles.ranks),
        step=step,
        plain=server.reply_seconds(documents.tested, min(config.server.concurrency, config.eval.limit or 1)),
        drafted=server.prefill_seconds(documents.tested.length),  # A replay needs the features, and little else.
        token_bytes=size,
        memory_bytes={"replies": serving, **dict.fromkeys(("training", "selection", "test"), training)},
        replicas=roles.replicas,
        servers=roles.readers,
        start=server.start_seconds if is_ours else 0.0,
    )
