"""Each preset, objective and key of the loss reaches the trainer that a config builds."""

from importlib.resources import files
from itertools import accumulate

import pytest

from conf.compose import compose_config
from distill import Document, Sampler
from distill.drafters import Shape
from eval.decode import decode
from eval.inputs import Inputs
from eval.replay import replay
from tests import tiny
from train.build import build_trainer


def options(group):
    return {path.name.removesuffix(".yaml") for path in (files("conf") / group).iterdir()}


def trainer_of(target, *overrides):
    sizes = "train.max_steps=8", "train.batch_size=2", "eval.depths=[3]", "runtime.device=cpu"
    config = compose_config([*overrides, f"target.model={target.pretrained.name}", *sizes], {})
    corpus = tiny.corpus(target, config.drafter, count=2, sampling=config.sampling)
    return build_trainer(Inputs(config, loaded=target), corpus, config.train)


@pytest.fixture(scope="module")
def exact(model):
    return tiny.load_target(model, training_precision="fp32")


# The two that are left out need a target of their own.
@pytest.mark.parametrize("drafter", sorted(options("drafter") - {"lm_smollm2", "mtp"}))
def test_each_preset_learns_and_decodes_as_it_was_trained(exact, tmp_path, drafter):
    trainer = trainer_of(exact, "+experiment=quickstart", f"drafter={drafter}", "train.greedy_temperature=0.1")
    losses = [trainer.step(step)["train/loss"] for step in range(8)]
    assert min(losses[1:]) < losses[0]
    draft = tiny.reloaded(trainer.drafter, tmp_path, exact)
    prompt = trainer.corpus.documents[0].prompt
    decoded = decode(exact, prompt, 14, Sampler(tiny.GREEDY), draft, Shape(3))
    document = Document(prompt, tuple(decoded.output_ids))
    (replayed,) = replay(trainer.drafter, [document], trainer.corpus.features, 3)
    ends = [list(accumulate(rounds)) for rounds in (decoded.rounds, (each.emitted for each in replayed.rounds(3)))]
    early = [[end for end in own if end < 10] for own in ends]  # A block narrows near the length limit.
    assert early[0] == early[1]


def test_each_objective_has_its_own_loss(exact):
    """Some begin as KL, and change as training goes on."""
    names = options("objective") - {"auto", "mix"}  # By default, those two are KL.
    losses = set()
    for name in names:
        trainer = trainer_of(exact, "drafter=eagle3_small", f"objective={name}")
        losses.add((trainer.step(0)["train/loss"], trainer.step(7)["train/loss"]))
    assert len(losses) == len(names)


@pytest.mark.parametrize("setting", ["train.depth_decay=0.1", "train.greedy_temperature=0.1"])
def test_a_setting_of_the_loss_reaches_it(exact, setting):
    usual = trainer_of(exact).step(0)["train/loss"]
    assert trainer_of(exact, setting).step(0)["train/loss"] != pytest.approx(usual, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3_4b_dspark", "qwen3_4b", "qwen3_8b", "llama31_8b"])
def test_a_gpu_experiment_trains_when_shrunk(tmp_path, name):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
    llama = {"rope_parameters": rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
    model = tiny.save_model(tmp_path, **llama if "llama" in name else {"kind": "qwen3"})
    trainer = trainer_of(tiny.load_target(model, training_precision="fp32"), f"+experiment={name}")
    losses = [trainer.step(step)["train/loss"] for step in range(4)]
    assert losses[-1] < losses[0]
