"""Builds a draft, its loss and its optimisers from a config, and refuses one that cannot be trained or served."""

import torch

from conf.schema import TrainConfig
from conf.sources import SELF
from distill import Finding, log, require
from distill.drafters import Corpus, checked_taps, planned_traits
from distill.engines import engines
from distill.engines.rules import LoopSettings
from distill.objectives.base import Teacher
from distill.objectives.loss import Loss
from distill.objectives.states import StateLoss
from distill.runtime import needing_memory
from eval.inputs import Inputs
from train.data.remote import exported_layers, server_command
from train.step import Trainer


def require_trainable(inputs: Inputs) -> None:
    """Refuse a target, a recipe or an engine that cannot work together, before any weights load."""
    config = inputs.config
    config.drafter.feature_layers(inputs.pretrained)  # The recipe refuses a target here.
    if config.train.shortlist:
        fault = "train.shortlist needs the default family with a frozen head, and train.compile=false."
        require(config.drafter.takes_shortlist and not config.train.compile, f"{fault} Unset it.")
    engine_findings(inputs)
    if config.features.taps:
        checked_taps(config.features.taps, inputs.pretrained)
    if inputs.ends_only:
        _require_no_layers_needed(inputs)


def show_server_command(inputs: Inputs) -> None:
    """Say how the user's server of features has to be started, which depends on the derived reply length."""
    config = inputs.config
    if config.features.mode == "server":
        command = server_command(inputs.pretrained, exported_layers(config, inputs.pretrained), config)
        log.info("The features come from a server that was started as: %s", command)


def _require_no_layers_needed(inputs: Inputs) -> None:
    config = inputs.config
    needs_layers = {
        "target.shards": config.target.shards > 1,
        "data=self": config.data.path == SELF,
        "eval.tree_nodes": bool(config.eval.tree_nodes),
        "eval.with_lookup": config.eval.with_lookup,
        **dict.fromkeys(config.drafter.keys_needing_layers(inputs.pretrained), True),
        "server.api=chat": config.server.api == "chat",
    }
    unusable = ", ".join(key for key, is_set in needs_layers.items() if is_set)
    fault = f"features.mode={config.features.mode} sends ids to a server that has the layers."
    require(not unusable, f"{fault} Change {unusable}.")


def engine_findings(inputs: Inputs) -> list[Finding]:
    """Refuse a draft that `serve.engine` cannot serve, and return where its figures would differ from ours."""
    config = inputs.config
    if not config.serve.engine:
        return []
    loop = LoopSettings(
        depth=max(config.eval.depths),
        samples=not config.sampling.greedy,
        tree_nodes=bool(config.eval.tree_nodes),
        min_confidence=bool(config.eval.min_confidence),
        block_verification=config.eval.block_verification,
    )
    draft = planned_traits(config.drafter, inputs.pretrained)
    texts = engines()[config.serve.engine].check_plan(draft, inputs.pretrained, loop, serve=inputs.serve)
    return [Finding("engine_differs", text) for text in texts]


@needing_memory("while building the draft", "Lower drafter.layers or drafter.vocab_size, or set features.mode=engine.")
def build_trainer(
    inputs: Inputs, corpus: Corpus, train: TrainConfig, *, engine: str | None = None, resumes: bool = False
) -> Trainer:
    """Build the trainer of a draft that `engine` can serve. With `resumes`, the caller must load a snapshot into it."""
    config = inputs.config
    recipe = engines()[engine].adapt(config.drafter, inputs.pretrained, corpus) if engine else config.drafter
    torch.manual_seed(config.seed)
    drafter = (recipe.for_resuming() if resumes else recipe).build(inputs.ends, corpus)
    teacher = Teacher(
        inputs.training_ends, drafter.vocabulary, config.sampling, greedy_temperature=train.greedy_temperature
    )
    loss = Loss(
        config.objective,
        teacher,
        recipe.depth,
        depth_decay=train.depth_decay,
        chunk=train.chunk,
        on_policy=train.on_policy,
        state_loss=StateLoss.fit(train.state_weight, corpus) if train.state_weight else None,
    )
    return Trainer(
        drafter,
        loss,
        corpus,
        config=train,
        lr=train.lr or recipe.default_lr,
        seed=config.seed,
        fsdp=config.distributed.fsdp,
        deepening=recipe.deepening(max(config.eval.depths)),
        drawn=config.extends.drawn if config.extends else 0,
        bundles=train.share_prefixes and recipe.takes_dialogues,
    )
