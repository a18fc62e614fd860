"""How the tuning fills its waves and times them, and what their requests hold."""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from conf.schema import ServerConfig
from distill import Sampling, UserError
from distill.engines import engines, sampling_fields
from distill.engines.process import EngineFailed, running
from distill.engines.server import Counters, Server, Wave
from eval.served.bench import EngineBench
from eval.served.costs import numbered, time_rounds
from eval.served.tune import Tuner

SAMPLED = Sampling(0.7, 0.9)
PROMPTS = [(1, 2, *range(10 * n, 10 * n + 8), 3, 4) for n in range(1, 5)]


class Recorder:
    """A client that notes the bodies that it is given, and answers in every engine's words."""

    root = "the server"

    def __init__(self, **answer):
        self.bodies = []
        self.answer = {
            "tokens": [5],
            "output_ids": [5],
            "choices": [{"token_ids": [5]}],
            "timings": {},
            "meta_info": {},
        }
        self.answer |= answer

    def json(self, path, body=None):
        self.bodies.append(body)
        return self.answer


def server_of(name, client):
    return engines()[name].server(client, SAMPLED, 4, 0)


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_timed_request_has_no_seed_where_one_would_slow_only_the_baseline(name):
    client = Recorder()
    server_of(name, client).generate((1, 2), 7)
    assert "seed" not in str(client.bodies)


@pytest.mark.parametrize("name", ["vllm", "sglang", "llama.cpp"])
def test_a_timed_request_has_the_engines_sampling_fields(name):
    client = Recorder()
    server_of(name, client).generate((1, 2), 7)
    (body,) = client.bodies
    assert sampling_fields(SAMPLED, name).items() <= body.get("sampling_params", body).items()


def test_llama_cpp_is_asked_for_the_temperature_first_and_for_no_penalty():
    fields = sampling_fields(SAMPLED, "llama.cpp")
    assert fields["samplers"] == ["temperature", "top_k", "top_p"]
    assert (fields["repeat_penalty"], fields["top_k"]) == (1, 0)
    assert sampling_fields(SAMPLED, None) == sampling_fields(SAMPLED, "vllm")


@pytest.mark.parametrize("name", ["sglang", "llama.cpp"])
def test_a_null_counter_is_zero_and_a_wrong_one_is_refused(name):
    nulls = {"timings": {"draft_n": None}, "meta_info": {"spec_verify_ct": None}}
    assert server_of(name, Recorder(**nulls)).serve([(1, 2)]).counters == Counters()
    with pytest.raises(UserError, match="not a count"):
        server_of(name, Recorder(timings={"draft_n": "x"}, meta_info={"spec_verify_ct": "x"})).serve([(1, 2)])


def test_sglangs_slots_are_those_that_its_schedulers_have():
    states = [{"effective_max_running_requests_per_dp": 5}] * 2
    assert server_of("sglang", Recorder(max_running_requests=64, internal_states=states)).slots() == 10


@pytest.mark.parametrize("is_link", [False, True])
def test_an_engine_finds_the_tools_beside_its_program(tmp_path, is_link):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in {"engine": "its-own-tool", "its-own-tool": "exit 42"}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (tmp_path / "link").symlink_to(folder / "engine")
    program = tmp_path / "link" if is_link else folder / "engine"
    with pytest.raises(EngineFailed, match="code 42"), running([str(program)], tmp_path / "log", 1):
        pass


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]])
def test_no_wave_of_the_tuning_repeats_a_prompt(prompts):
    sent = [prompt for (load,) in Tuner(None, prompts, [3], 8)._turns(8) for prompt in load.prompts]
    assert len(set(sent)) == len(sent) == 16
    assert {(prompt[:2], prompt[-2:]) for prompt in sent} == {((1, 2), (3, 4))}
    assert max(map(len, sent)) == len(prompts[0])


def test_the_tuning_takes_real_prompts_before_it_makes_any():
    turns = Tuner(None, PROMPTS[:2], [3], 8, spare=PROMPTS[2:])._turns(2)
    assert [prompt for (load,) in turns for prompt in load.prompts] == PROMPTS


def test_timed_rounds_differ_in_more_than_their_number():
    long = [(1, 2, 2, 2, *prompt) for prompt in PROMPTS]
    assert len({prompt[4:] for prompt in itertools.islice(numbered(long), 32)}) == 32


@dataclass
class Compiling(Server):
    """A step takes 4 ms, and a round 6. The first long reply also waits for a compiler."""

    depth: int = 0
    compiled: set = field(default_factory=set)

    def generate(self, prompt, seed):
        raise NotImplementedError

    def serve(self, prompts, concurrency=1):
        rounds = (self.max_new_tokens - 1) * len(prompts)
        seconds = 0.01 + rounds * (0.006 if self.depth else 0.004)
        if self.max_new_tokens > 8 and self.depth and not self.compiled:
            self.compiled.add(True)
            seconds += 5
        counters = Counters(rounds, self.depth * rounds) if self.depth else Counters()
        return Wave(prompts, [[5] * self.max_new_tokens for _ in prompts], seconds, counters)


def test_a_compile_does_not_land_in_the_cost_of_a_round(monkeypatch):
    def start(bench, setting):
        server = Compiling(None, SAMPLED, 8, 0, depth=setting.speculation.depth)
        bench._current = setting, None, server

    monkeypatch.setattr(EngineBench, "_start", start)
    monkeypatch.setattr(EngineBench, "_identity", lambda bench, setting: setting.speculation.depth)
    monkeypatch.setattr(EngineBench, "_stored", lambda bench, setting, inputs, measure: measure())
    monkeypatch.setattr(EngineBench, "starts_quickly", False)
    commands = SimpleNamespace(dtypes=[None], engine=engines()["vllm"])
    bench = EngineBench(commands, SAMPLED, 0, ServerConfig(), "a GPU")
    costs = time_rounds(bench, ["draft"], [3], [1], PROMPTS)["draft", 1]
    assert costs.rounds == pytest.approx({0: 0.004, 3: 0.006})
