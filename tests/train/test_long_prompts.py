"""A prompt that leaves less room than the derived limit gets a shorter reply, and the others keep theirs."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from conf.compose import compose_config
from eval.inputs import Inputs
from eval.prompts import read_section
from tests import tiny
from tests.states_server import StatesServer
from train.data.corpus import CorpusBuilder
from train.derive import with_recipe
from train.derive.facts import Devices

CONTEXT = 600
LONG = 340


@pytest.fixture
def derived(tmp_path, monkeypatch):
    """Gives the inputs that a GPU would derive, for a short prompt and a long one, and a model that never stops."""
    monkeypatch.chdir(tmp_path)
    model = tiny.save_model(Path("model"), max_position_embeddings=CONTEXT, num_hidden_layers=1)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][tiny.STOP] = 0
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    tiny.write_rows("prompts.jsonl", [{"prompt_ids": [1, 5, 6]}, {"prompt_ids": [1, *[7] * (LONG - 1)]}])
    job = "target.model=./model data.path=prompts.jsonl runtime.device=cpu runtime.training_precision=fp32 drafter=lm"

    def derive(*overrides):
        inputs = Inputs(compose_config([*job.split(), "drafter.layers=1", *overrides]))
        return with_recipe(inputs, {"lengths": {"prompts": {"max": LONG}}}, Devices(is_gpu=True, memory_gb=85))

    return derive


def lengths(inputs):
    """Read the prompts under the derived settings, as a restart does, and write their replies."""
    corpus = CorpusBuilder(inputs).from_prompts(read_section(inputs, "data").conversations)
    return {len(document.prompt): len(document.reply) for document in corpus.documents}


@pytest.mark.parametrize("is_general", [False, True])
def test_only_the_long_prompts_reply_is_cut(derived, is_general):
    inputs = derived(f"target.general_path={is_general}")
    assert lengths(inputs) == {3: CONTEXT // 2, LONG: CONTEXT - LONG}
    assert inputs.config.eval.max_new_tokens == CONTEXT - LONG


def test_a_server_is_asked_for_no_more_than_the_context_holds(derived, tmp_path):
    with StatesServer("model", tmp_path / "states", [0]) as server:
        server.answer = lambda prompt, length, layers: ([5] * length, None)
        server.spoil = lambda tensors: {"token_ids": tensors["token_ids"]}
        found = lengths(derived("replies.source=server", f"server.url={server.url}/v1"))
        server.shutdown()
    assert sorted(server.asked) == sorted(found.values()) == [CONTEXT - LONG, CONTEXT // 2]


def test_a_length_that_the_user_sets_still_leaves_the_long_prompt_out(derived):
    assert derived("replies.max_new_tokens=300").renderer.max_tokens == CONTEXT - 300
