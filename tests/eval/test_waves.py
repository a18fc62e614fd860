"""How waves are formed, sent and stored, what their requests hold, and what is computed from them."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from conf.schema import ServeConfig, ServerConfig
from distill import Sampling, UserError
from distill.data import Conversation
from distill.drafters import LOOKUP
from distill.engines import engines, sampling_fields
from distill.engines.launch import Speculation
from distill.engines.process import EngineFailed, running
from distill.engines.server import Server
from distill.engines.waves import Counters, EngineRequest, Wave
from eval.findings import repetition_findings
from eval.result import InEngine
from eval.served import bench
from eval.served.bench import EngineBench, Load, Trial, send_wave
from eval.served.commands import PLAIN, Commands, Setting
from eval.served.levels import Served, ServedLevel, split_into_waves
from tests.simulated import SimulatedEngine

SAMPLED = Sampling(0.7, 0.9)
REQUEST = EngineRequest((1, 2), SAMPLED, max_new_tokens=4, seed=7)
LOOKING_UP = Setting(LOOKUP, Speculation(2, lookup=2))
TURNS = [[Load([(1, number)], concurrency=1, tokens=4)] for number in range(3, 7)]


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

    def model(self):
        return "m"

    def json(self, path, body=None):
        self.bodies.append(body)
        return self.answer


def server_of(name, client):
    return Server(engines()[name], client, SAMPLED, max_new_tokens=4, seed=0)


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_timed_request_has_no_seed_where_one_would_slow_only_the_baseline(name):
    client = Recorder()
    engines()[name].generate(client, REQUEST)
    assert "seed" not in str(client.bodies)


@pytest.mark.parametrize("name", ["vllm", "sglang", "llama.cpp"])
def test_a_timed_request_has_the_engines_sampling_fields(name):
    client = Recorder()
    engines()[name].generate(client, REQUEST)
    (body,) = client.bodies
    assert sampling_fields(SAMPLED, name).items() <= body.get("sampling_params", body).items()


def test_a_greedy_timed_request_asks_llama_cpp_for_the_best_token_alone():
    client = Recorder()
    engines()["llama.cpp"].generate(client, replace(REQUEST, sampling=Sampling()))
    (body,) = client.bodies
    assert (body["samplers"], body["top_k"], body["temperature"]) == (["top_k"], 1, 0)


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


@pytest.mark.parametrize(
    ("count", "level", "sizes"),
    [(1, 4, [8]), (12, 8, [16] * 4), (40, 8, [10] * 4), (22, 2, [5, 5, 4, 4, 4]), (3, 1, [1] * 3)],
)
def test_waves_fill_the_slots_and_repeat_a_prompt_only_for_that(count, level, sizes):
    found = split_into_waves([Conversation((n,)) for n in range(count)], level)
    assert list(map(len, found)) == sizes
    assert sorted(each.prompt for wave in found for each in set(wave)) == [(n,) for n in range(count)]
    assert sum(each.weight for wave in found for each in wave) == pytest.approx(count)


def test_a_conversation_stays_in_one_wave_and_a_lower_fill_shortens_the_waves():
    prompts = [Conversation((n,), group=n % 6) for n in range(24)]
    assert [{each.group for each in wave} for wave in split_into_waves(prompts, 2)] == [{n} for n in range(6)]
    assert list(map(len, split_into_waves(prompts[:4], 8, fill=1))) == [8] * 4


def served_in(*seconds):
    return Served([Wave([(1,)], [[5] * 9], each, Counters(steps=4, proposed=8, accepted=4)) for each in seconds])


def test_a_levels_speedup_weighs_each_wave_by_its_traffic():
    requests = split_into_waves([Conversation((1,), weight=3), Conversation((2,), weight=1)], 1)
    drafted = served_in(1, 5)
    level = ServedLevel(1, requests, plain=served_in(4, 4), chosen=drafted, best=drafted)
    assert level.ratio(level.plain, drafted).value == pytest.approx(2)  # Unweighted, it would be 4/3.
    assert level.accept_length(drafted) == 2


@pytest.mark.parametrize(("prompts", "experts", "blocks"), [(2, 1, [False]), (2, 8, [True]), (16, 8, [])])
def test_repeated_prompts_block_only_for_a_mixture_of_experts(prompts, experts, blocks):
    requests = split_into_waves([Conversation((number,)) for number in range(prompts)], 4)
    measured = InEngine("vllm", [ServedLevel(4, requests, plain=None, chosen=Served([]), best=Served([]))], tuning=[])
    target = SimpleNamespace(config=SimpleNamespace(num_experts=experts))
    assert [finding.blocks for finding in repetition_findings(measured, target)] == blocks


@pytest.fixture
def engine(monkeypatch):
    return SimulatedEngine(monkeypatch)


@pytest.fixture
def bench_for(engine, target, tmp_path):
    def build(name):
        commands = Commands(ServeConfig(engine=name, command="true", concurrency=[1]), target.pretrained, tmp_path)
        commands.size_servers([], 32)
        return EngineBench(commands, sampling=SAMPLED, seed=0, client=ServerConfig(), hardware="a GPU")

    return build


@pytest.mark.parametrize(("quick_start", "order"), [(100, "ABABA"), (0, "ABA")])
def test_settings_take_turns_as_often_as_the_engines_start_allows(engine, bench_for, monkeypatch, quick_start, order):
    monkeypatch.setattr(bench, "QUICK_START", quick_start)
    with bench_for("vllm") as sender:
        (results,) = sender.run("Testing", [Trial([PLAIN, LOOKING_UP], TURNS)])
    assert "".join("B" if "--speculative-config" in start else "A" for start in engine.starts) == order
    assert [wave.prompts for (wave,) in results[LOOKING_UP]] == [load.prompts for (load,) in TURNS]


def test_a_stored_wave_is_reused_but_never_paired_with_a_fresh_one(engine, bench_for):
    def plain_seconds(*others):
        with bench_for("vllm") as sender:
            return sender.run("Testing", [Trial([PLAIN, *others], TURNS)])[0][PLAIN][0][0].seconds

    before = plain_seconds()
    engine.row = 1  # The machine has slowed.
    assert plain_seconds() == before < plain_seconds(LOOKING_UP)


def test_sglangs_lookup_is_a_chain_and_forgets_each_wave_before_the_next(engine, bench_for):
    with bench_for("sglang") as sender:
        sender.serve(LOOKING_UP, [load for (load,) in TURNS], "Testing")
    assert {before for before, path in itertools.pairwise(engine.paths) if path == "/generate"} == {"/flush_cache"}
    assert "--speculative-ngram-max-bfs-breadth 1" in " ".join(engine.starts[-1])


@pytest.mark.parametrize(("steady", "seconds"), [(True, 0.3), (False, 5)])
def test_a_compile_does_not_land_in_a_steady_wave(monkeypatch, steady, seconds):
    times = itertools.chain([5], itertools.repeat(0.3))
    monkeypatch.setattr(Server, "serve", lambda *_: Wave([(1,)], [[5]], next(times), Counters()))
    load = Load([(1,)], concurrency=1, tokens=1, steady=steady)
    assert send_wave(server_of("vllm", None), load, "name").seconds == seconds
