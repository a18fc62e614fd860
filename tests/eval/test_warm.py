"""Timings start from a warm prefix on both sides, and never from a request's own text."""

import pytest
import torch

from conf.schema import ServeConfig, ServerConfig
from distill import Sampler, shared_length
from distill.data import Conversation
from distill.drafters import Shape, load_draft
from distill.drafters.lookup import Lookup
from distill.engines.launch import Speculation
from distill.targets import Target
from distill.targets.warm import WarmPrefixes
from eval.decode import Decoding, WarmStart, decode
from eval.findings import count_findings
from eval.measure import Bench
from eval.report.record import engine_fields
from eval.result import Conditions, InEngine, Result
from eval.served.bench import EngineBench, Load
from eval.served.commands import PLAIN, Commands, Setting
from eval.served.levels import shared_prefixes
from eval.served.measure import measure_tuned
from eval.served.tune import Tuned
from tests import architectures, stand_in, tiny
from tests.simulated import SimulatedEngine

FIRST = (1, *range(10, 50))
SECOND = (1, *range(60, 20, -1))
PROMPTS = [(*prefix, 3 + number, 4) for number, prefix in enumerate([FIRST, SECOND] * 2)]


def same_warm_and_cold(target, draft):
    prefixes = WarmPrefixes(target)
    for prompt in PROMPTS:
        warm, cold = (
            decode(target, prompt, 12, Sampler(tiny.GREEDY), draft, Shape(3), warm=start)
            for start in (WarmStart(prefixes, 41), None)
        )
        assert (warm.output_ids, warm.rounds) == (cold.output_ids, cold.rounds)


@pytest.mark.parametrize("name", [*tiny.RECIPES, "lookup", None])
def test_a_warm_prefix_changes_no_token_and_no_round(target, saved_draft, name):
    same_warm_and_cold(target, name and (Lookup() if name == "lookup" else load_draft(saved_draft(name), target)))


def test_so_it_is_with_recurrent_layers(tmp_path):
    same_warm_and_cold(tiny.load_target(architectures.save(tmp_path, "qwen3_next")), Lookup())


def test_the_draft_proposes_from_the_same_states(target, saved_draft):
    draft = load_draft(saved_draft("eagle3"), target)
    sampler = Sampler(tiny.Sampling(1.0), 0)
    warm, cold = (
        Decoding(target, PROMPTS[0], Sampler(tiny.GREEDY), draft, warm=start).drafting.propose(Shape(1), sampler)
        for start in (WarmStart(WarmPrefixes(target), 41), None)
    )
    torch.testing.assert_close(warm.probabilities, cold.probabilities, atol=1e-5, rtol=1e-3)


def test_each_prefix_is_read_once_and_off_the_clock(target, monkeypatch):
    widths = []
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda c, x, *a, **k: widths.append(x.numel()) or forward(c, x, *a, **k))
    prompts = [Conversation(prompt, prefix=41) for prompt in PROMPTS]
    warm, cold = (Bench(target, tiny.GREEDY, 2, prefixes=each) for each in (WarmPrefixes(target), None))

    runs = warm.time({"a": warm.decoder(), "b": warm.decoder()}, prompts, "")
    assert [width for width in widths if width > 2] == [43, 41, 41]  # The first is a warm-up.
    assert widths.count(2) == 2 + 2 * len(prompts)  # With the warm-up.
    for first, second in zip(runs["b"], cold.time({"b": cold.decoder()}, prompts, "")["b"], strict=True):
        assert first.prefill_seconds < second.prefill_seconds / 2
        assert first.seconds + first.prefix_seconds == pytest.approx(second.seconds + 0.01, rel=0.02)


@pytest.fixture
def engine(monkeypatch):
    """Also notes for each request how many of its tokens the engine's cache had."""
    engine = SimulatedEngine(monkeypatch)
    engine.hits = []
    post = stand_in.StandIn.post

    def caching(server, path, body):
        if prompt := body.get("prompt") or body.get("input_ids"):
            held = vars(server).setdefault("held", {}).setdefault(body.get("cache_salt"), [])
            found = [shared_length(prompt, other) for other in held] if body.get("cache_prompt", True) else []
            engine.hits.append((tuple(prompt), max(found, default=0)))
            held.append(prompt)
        return post(server, path, body)

    monkeypatch.setattr(stand_in.StandIn, "post", caching)
    return engine


def sender_of(name, target, folder):
    (folder / "target.gguf").touch()
    model = str(folder / "target.gguf") if name == "llama.cpp" else None
    commands = Commands(
        ServeConfig(engine=name, command="true", model=model, concurrency=[1]), target.pretrained, folder
    )
    commands.size_servers([], 80)
    return EngineBench(commands, sampling=tiny.GREEDY, seed=0, client=ServerConfig(), hardware="a GPU")


@pytest.mark.parametrize("name", ["vllm", "sglang", "llama.cpp"])
def test_an_engine_finds_the_prefix_and_never_a_requests_own_text(engine, target, tmp_path, name):
    prompts = [(*prompt, *range(20, 40)) for prompt in PROMPTS]
    with sender_of(name, target, tmp_path) as sender:
        sender.prefixes = {FIRST, SECOND}
        for turn, wave in enumerate([prompts, prompts[:2], [prompts[0]] * 2]):
            sender.serve(PLAIN, [Load(wave, 1, 4, prefixes=sender.warm_lengths(wave))], f"turn {turn}")
    hits = [hit for prompt, hit in engine.hits if prompt in prompts]
    assert hits == [41] * 7 + [0 if name == "llama.cpp" else 41]


def test_an_engine_is_measured_cold_too_and_a_draft_that_suffers_from_a_hit_is_found(
    engine, target, saved_draft, tmp_path, monkeypatch
):
    count = stand_in.StandIn.count

    def forgetful(server, path, output, steps, accepted):
        is_hit = steps and engine.hits[-1][1]
        return count(server, path, output, *((len(output) - 1, 0) if is_hit else (steps, accepted)))

    monkeypatch.setattr(stand_in.StandIn, "count", forgetful)
    prompts = [Conversation(prompt, prefix=41) for prompt in PROMPTS]
    setting = Setting(saved_draft("lm"), Speculation(2))
    with sender_of("vllm", target, tmp_path) as sender:
        sender.prefixes = shared_prefixes(prompts)
        levels = measure_tuned(sender, {1: Tuned(setting, 2, [])}, {1: setting}, rivals={}, prompts=prompts, tokens=7)
    measured = InEngine("vllm", levels, tuning=[])
    fields = engine_fields(measured)
    assert (fields["accept_length"], fields["concurrency"][0]["cold_accept_length"]) == (1, 3)
    assert fields["speedup"]["value"] < 1 < fields["cold_speedup"]["value"]
    (finding,) = count_findings(Result(Conditions(None, {}, tiny.GREEDY, 7), prompts, engine=measured))
    assert "prefix cache" in finding.text


def test_a_whole_job_reads_a_prefix_once_for_each_kind_of_pass(command, small_job, tmp_path, monkeypatch):
    system = " ".join(f"w{3 + number % 50}" for number in range(200))
    rows = [row | {"system": system} for row in tiny.read(tmp_path / "prompts.jsonl")]
    wide = []
    forward = Target.forward

    def counted(target, cache, tokens, *others, **options):
        wide.extend([tokens.shape[1]] if tokens.shape[1] >= 200 else [])
        return forward(target, cache, tokens, *others, **options)

    monkeypatch.setattr(Target, "forward", counted)
    command("distill", *small_job, f"data.path={tiny.write_rows('log.jsonl', rows)}", "run.dir=run")

    samples = tiny.read("run/samples.jsonl")
    assert [row["replayed_rounds"] for row in samples] == [len(row["rounds"]) for row in samples]
    # The untrained draft's scales, decoding with taps and without, the replies, and each evaluation's prediction.
    assert len(wide) == 1 + 2 + 1 + 2
