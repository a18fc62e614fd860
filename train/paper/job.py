"""Plans a job on paper: its recipe, each stage's memory and hours, and the command that fits."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from conf.keys import set_values
from conf.overrides import split_overrides
from conf.schema import Config
from distill import Document, UserError, first_line, log, redacted, require, strip_marks
from distill.engines import engines
from distill.engines.division import devices_per_server
from distill.files import FORMAT_VERSION
from distill.run.origin import full_name
from distill.targets.outline import Outline
from distill.targets.quantised import is_dequantised, require_readable
from distill.targets.sharding import sharding_plan
from eval.inputs import Inputs
from eval.typical import typical_document
from train.build import require_trainable
from train.derive import with_placement, with_recipe
from train.derive.facts import Devices, Facts
from train.forecast import forecast_run
from train.paper.cluster import NODE, Roles, assign_roles
from train.paper.costs import Documents, paper_costs
from train.paper.gpus import GPUS, find_gpu
from train.rehearsal import longest_lengths
from train.sizes import RunSizes, read_sizes

Plan = dict[str, Any]
Changes = dict[str, Any]  # Values by their dotted keys.

_USUAL_REPLY = 512  # Tokens, and four times as many with reasoning.
_ANOTHER_HOST = "http://HOST:8000/v1"


class _PaperInputs(Inputs):
    """Opens a target's config and any tokenizer, and looks for no device."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, ends_only=config.has_remote_layers)

    @cached_property
    def pretrained(self) -> Outline:
        settings = self.config.target
        require(settings.model, "No target is set. Pass target.model=<hub id, or folder with a config.json>.")
        outline = Outline(str(settings.model), settings.revision, settings.trust_remote_code)
        if settings.shards > 1:
            sharding_plan(outline, settings.shards)
        return outline


def plan_on_paper(config: Config) -> Plan:
    """Return the content of plan.json. If the job does not fit, `fix` has the least change with which it does."""
    require(config.plan.device, f"plan.devices needs plan.device, one of {', '.join(GPUS)}.")
    find_gpu(str(config.plan.device))
    inputs = _PaperInputs(config)
    require_trainable(inputs)
    sizes = read_sizes(inputs)
    inputs = inputs.with_traffic(sizes.summary)
    log.info("Counting the job's operators and memory, on paper.")
    job = _Job.derive(inputs, sizes, {})
    plan = job.plan()
    if not plan["fits"]:
        log.info("That does not fit. Looking for a job that does.")
        plan["fix"] = _find_fix(inputs, sizes, job)
    return plan


@dataclass(frozen=True)
class _Job:
    """Holds a job with all its settings derived for its GPUs."""

    inputs: Inputs
    sizes: RunSizes
    changes: Changes  # To the user's command.
    roles: Roles
    facts: Facts

    @classmethod
    def derive(cls, inputs: Inputs, sizes: RunSizes, changes: Changes) -> "_Job":
        implied = {}
        if changes.get("features.mode") == "online" and not inputs.config.is_given("replies.source"):
            implied["replies.source"] = "target"  # The mode that is left had put a server in its place.
        config = replace(set_values(inputs.config, changes | implied), given=inputs.config.given | set(changes))
        gpu = find_gpu(str(config.plan.device))
        count = config.plan.devices or 1
        devices = Devices(is_gpu=True, memory_gb=gpu.memory_gb, count=count)
        config = with_placement(inputs.with_config(config), devices).config
        inputs = inputs.with_config(config)
        inputs.ends_only = config.has_remote_layers
        require_trainable(inputs)
        facts = Facts.of(inputs, sizes.summary, devices)
        roles = assign_roles(config, count, _server_devices(config, facts))
        inputs = with_recipe(inputs, sizes.summary, replace(devices, count=roles.replicas))
        return cls(inputs, sizes, changes, roles=roles, facts=facts)

    def plan(self) -> Plan:
        config = self.sizes.apply(self.inputs.config)
        if self._has_images:
            config = replace(config, target=replace(config.target, general_path=True))
        pretrained = self.inputs.pretrained
        gpu = find_gpu(str(config.plan.device))
        documents = self._documents()
        costs, engine = paper_costs(config, pretrained, documents, gpu=gpu, roles=self.roles)
        forecast = forecast_run(config, costs, self.sizes.count, engine=engine, room_bytes=gpu.usable_bytes)
        return {
            "format_version": FORMAT_VERSION,
            "modelled": True,
            "target": full_name(pretrained),
            "revision": pretrained.revision,
            "sampling": asdict(config.sampling),
            "device": gpu.name,
            "devices": config.plan.devices or 1,
            "roles": asdict(self.roles),
            "features": config.features.mode if config.has_remote_layers else _storage(forecast),
            "prompt_tokens": len(documents.trained.prompt),
            "reply_tokens": len(documents.trained.reply),
            **forecast,
            "fits": forecast["fits"] and not self.roles.fault,
            "notes": list(self._notes()),
            "command": self.roles.command([*self._training_overrides(), *config.search_flags]),
            "plan_command": f"draftsmith plan {shlex.join([*self._overrides(), *config.search_flags])}",
        }

    @property
    def _has_images(self) -> bool:
        return bool(self.sizes.summary.get("with_images"))

    def _documents(self) -> Documents:
        config = self.inputs.config
        facts = self.facts
        guess = facts.typical_reply or _USUAL_REPLY
        if facts.thinks and config.replies.source != "logged":  # The data's own replies may lack the reasoning.
            guess = max(guess, 4 * _USUAL_REPLY)
        reply = config.plan.reply_tokens or guess
        longest, limit = longest_lengths(config, self.sizes.summary, facts.context)
        prompts = [Document(tuple(strip_marks(each.prompt)), ()) for each in self.sizes.sample]
        trained = typical_document(prompts, min(reply, limit))
        tested = typical_document(prompts, min(reply, config.eval.max_new_tokens))
        return Documents(
            trained, tested, self.sizes.count * config.replies_per_prompt, longest_prompt=longest, longest_reply=limit
        )

    def _overrides(self) -> list[str]:
        kept = [each for each in self.inputs.config.overrides if each.lstrip("+").partition("=")[0] not in self.changes]
        return [*redacted(kept), *_as_overrides(self.changes)]

    def _training_overrides(self) -> list[str]:
        overrides = self._overrides()
        kept = [each for each in overrides if not each.lstrip("+").startswith(("dry_run=", "plan."))]
        is_dry_by_file = "dry_run" not in split_overrides(overrides)[0]
        return [*kept, "dry_run=false"] if is_dry_by_file else kept

    def _notes(self) -> Iterator[str]:
        config = self.inputs.config
        pretrained = self.inputs.pretrained
        if isinstance(pretrained, Outline) and not pretrained.has_tokenizer:
            yield "The target has no tokenizer here, so tokens are counted roughly, and with no chat template."
        if config.replies.source != "logged" and not config.plan.reply_tokens:
            yield "The replies' length is a guess, which most of the time follows. Set plan.reply_tokens to their mean."
        if config.has_remote_layers or config.replies.source == "server" or config.serve.launch:
            yield "The engine's part is an estimate from the target's sizes. No engine has been timed on a GPU."
        if config.server.url:
            yield f"Your server is taken to have {self.roles.server_devices} more of these GPUs."
        if config.train.compile or config.runtime.attention == "flex" or config.runtime.hub_kernels:
            yield "The time that compiling, FlexAttention and the Hub's kernels save is left out."
        if config.target.shards > 1:
            yield "A sharded target is slow in our loop. Compare features.mode=engine."
        if self._has_images:
            yield "The vision model's memory and time are left out."
        has_experts = self.facts.layer_weights(active=True) < self.facts.layer_weights()
        if has_experts and not config.has_remote_layers and not find_gpu(str(config.plan.device)).groups_experts:
            yield "On this GPU, our loop decodes a mixture of experts more slowly than is modelled."
        if pretrained.is_quantised and not config.has_remote_layers:
            if is_dequantised(pretrained.quantisation, "cuda", config.runtime.hub_kernels):
                yield "Our loop holds the quantised weights as plain ones. With features.mode=engine they stay small."
            try:
                require_readable(pretrained.name, pretrained.quantisation)
            except UserError as error:
                yield f"As this machine is set up, the job would be refused: {error}"


def _server_devices(config: Config, facts: Facts) -> int:
    """Return the GPUs of each server. As in the job, a number in `serve.args` wins over `features.devices`."""
    count = config.features.devices or devices_per_server(facts.target_bytes, 1e9 * facts.devices.memory_gb)
    if config.features.mode != "engine" or config.serve.engine not in (None, "vllm"):
        return count
    vllm = engines()["vllm"]
    return vllm.all_devices(vllm.with_devices(config.serve.args, count))


def _storage(forecast: Plan) -> str:
    return "cache" if forecast["run"]["disk_bytes"]["features"] else "online"


def _as_overrides(changes: Mapping[str, Any]) -> list[str]:
    words = {True: "true", False: "false", None: "null"}
    return [f"{key}={value if type(value) in (int, str) else words[value]}" for key, value in changes.items()]


def _find_fix(inputs: Inputs, sizes: RunSizes, job: _Job) -> Plan | None:
    """Return the first of ever larger changes with which the job fits, or None if none does."""
    refusal = None
    for placement in _placements(job):
        try:
            found = _fit_step(inputs, sizes, _Job.derive(inputs, sizes, placement))
        except UserError as error:  # Such as a draft that needs the target's layers.
            refusal = first_line(error)
            continue
        if found:
            changes, plan = found
            kept = "command", "plan_command", "device", "devices", "stages"
            return {"overrides": _as_overrides(changes), **{key: plan[key] for key in kept}}
    if refusal:
        log.warning("Warning: %s", refusal)
    return None


def _placements(job: _Job) -> Iterator[Changes]:
    """Yield the ways to run the target: as it is, in an engine, on more GPUs, on larger ones, and on another host."""
    config = job.inputs.config
    count = config.plan.devices or 1
    gpu = find_gpu(str(config.plan.device))
    yield {}
    # A server has the whole target, and no budget can time it.
    remote: Changes = {"target.shards": 1} if config.target.shards > 1 else {}
    if config.run.minutes:
        remote |= {"run.minutes": None, "train.minutes": max(1, round(config.run.minutes / 2))}
    is_served = config.features.mode == "engine"
    engine = remote if is_served else remote | {"features.mode": "engine"}
    if not config.server.url:
        yield {"features.mode": "online"} if is_served else engine
        yield from (engine | {"plan.devices": more} for more in (2, 4, NODE) if more > count)
    for larger in (each for each in GPUS.values() if each.memory_gb > 1.1 * gpu.memory_gb):
        yield {"plan.device": larger.name}
        if not config.server.url:
            yield engine | {"plan.device": larger.name, "plan.devices": max(count, NODE)}
    if config.features.mode != "server":
        yield remote | {"features.mode": "server", "server.url": config.server.url or _ANOTHER_HOST}


def _fit_step(inputs: Inputs, sizes: RunSizes, job: _Job) -> tuple[Changes, Plan] | None:
    """Return the changes with which a job fits on its GPUs, with the largest step that does, and their plan."""
    config = job.inputs.config
    held = 0 if config.has_remote_layers else job.facts.target_bytes / config.target.shards
    if job.roles.fault or held > 1e9 * job.facts.devices.memory_gb:
        return None

    def attempt(step: Changes) -> tuple[Changes, Plan] | None:
        changes = job.changes | step
        plan = _Job.derive(inputs, sizes, changes).plan()
        return (changes, plan) if plan["fits"] else None

    if job.changes and (found := attempt({})):
        return found
    *milder, smallest = _smaller_steps(config, job.roles)
    if not (last := attempt(smallest)):
        return None
    return next(filter(None, map(attempt, milder)), last)


def _smaller_steps(config: Config, roles: Roles) -> Iterator[Changes]:
    """Yield ever more frugal settings, none of which changes what is learnt."""
    train = config.train
    changes: Changes = {"replies.batch_size": None} if config.replies.batch_size else {}
    if changes:
        yield changes
    sizes = {
        "train.micro_batch_tokens": train.micro_batch_tokens,
        "train.micro_batch_anchors": train.micro_batch_anchors or train.micro_batch_tokens,
        "train.chunk": train.chunk,
    }
    for most in (2048, 1024, 512, 128):
        limits = dict(zip(sizes, (4 * most, most, most), strict=True))
        lowered = {key: limits[key] for key in sizes if limits[key] < sizes[key]}
        if changes | lowered != changes:
            changes = changes | lowered
            yield changes
    changes = changes | {"train.checkpoint_activations": True}
    yield changes
    if roles.replicas > 1 and not config.distributed.fsdp:
        yield changes | {"distributed.fsdp": True}
