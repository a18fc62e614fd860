"""The tuner's choices, with its shipped thresholds, against an engine that is a formula."""

import itertools
import math
import shutil
from types import SimpleNamespace

import pytest

from distill import Document, Sampling, UserError
from distill.drafters import LOOKUP, saved_traits
from distill.engines import engines
from distill.engines.launch import Speculation
from distill.engines.process import EngineFailed
from distill.engines.waves import Counters, Wave
from eval.replay import Replay
from eval.served.commands import PLAIN, Setting
from eval.served.costs import engine_costs, is_close_call, level_plan
from eval.served.distinct import number_prompts
from eval.served.tune import Tuned, Tuner, settings_to_time
from tests import tiny

PROMPTS = [(1, 2, *range(10 * n, 10 * n + 8), 3, 4) for n in range(1, 5)]
TOKENS = 25


class FormulaBench:
    """A pass costs 1 for all the requests in it, and `row` for each token. A round accepts up to two tokens."""

    def __init__(self, name, traits, folder):
        engine = engines()[name]
        self.commands = SimpleNamespace(engine=engine, dtypes=engine.dtypes, traits=traits, folder=folder)
        self.commands.target = SimpleNamespace(adapters={})
        self.sampling = tiny.GREEDY
        self.starts_quickly = False
        self.row = 0.05
        self.row_at = {}  # Another `row`, by the label of a step.
        self.slowdown = lambda speculation: 1.0
        self.refuses = lambda setting: False
        self.follows_schedules = True
        self.trials = {}  # By label.

    def warm_lengths(self, prompts):
        return []

    def fix(self, setting):
        return ""

    def run(self, label, trials, optional=False):
        self.trials[label] = trials
        row = self.row_at.get(label, self.row)
        return [
            {
                setting: [[self.serve(setting, load, row) for load in turn] for turn in trial.turns]
                for setting in trial.settings
                if not (optional and self.refuses(setting))
            }
            for trial in trials
        ]

    def serve(self, setting, load, row):
        speculation = setting.speculation
        depth = speculation.depth
        if speculation.schedule and self.follows_schedules:
            depth = next(own for first, last, own in speculation.schedule if first <= load.concurrency <= last)
        requests = len(load.prompts)
        emitted = requests * (load.tokens - 1)
        accepted = 0 if setting.draft == LOOKUP else min(depth, 2)
        rounds = requests * math.ceil((load.tokens - 1) / (accepted + 1))
        passes = requests + rounds
        seconds = (passes / load.concurrency + row * (passes + depth * rounds)) * self.slowdown(speculation)
        counters = Counters(rounds, depth * rounds, emitted - rounds) if depth else Counters()
        return Wave(load.prompts, [[5] * load.tokens] * requests, seconds, counters)


@pytest.fixture
def draft(saved_draft):
    return saved_draft("eagle3")


@pytest.fixture
def new_bench(target, tmp_path):
    return lambda name: FormulaBench(name, lambda draft: saved_traits(draft, target.pretrained), tmp_path)


@pytest.fixture
def bench(new_bench):
    return new_bench("vllm")


def replays(accepted=2, sure=3):
    """One reply, in which the first `accepted` tokens from each anchor are right, and the first `sure` confident."""
    chances = [float(place < accepted) for place in range(3)]
    confidences = [0.9 if place < sure else 0.1 for place in range(3)]
    document = Document(PROMPTS[0], tuple(range(100, 100 + TOKENS)))
    return [Replay(document, [chances] * (TOKENS - 1), [confidences] * (TOKENS - 1))]


def tuner(bench, depths=(1, 2, 3), prompts=PROMPTS, spare=()):
    return Tuner(bench, prompts, depths, TOKENS, spare=spare)


def prompts_in(trial):
    return [prompt for turn in trial.turns for prompt in turn[0].prompts]


def test_the_engines_costs_are_those_of_a_round_without_the_prefill(bench, draft):
    costs = engine_costs(bench, [draft], [1, 2, 3, 4, 7], [1, 4], PROMPTS)
    for level in (1, 4):
        assert costs[draft, level].plain == pytest.approx(1 / level + 0.05)
        assert costs[draft, level].rounds == pytest.approx({n: 1 / level + 0.05 * (n + 1) for n in (1, 3, 7)})


def test_an_engine_that_ignores_the_draft_is_refused(bench, draft):
    serve = bench.serve
    bench.serve = lambda setting, load, row: serve(PLAIN, load, row)
    with pytest.raises(EngineFailed, match="drafted no token"):
        engine_costs(bench, [draft], [2], [1], PROMPTS)


def test_short_waves_are_timed_thrice_and_no_prefill_can_come_from_the_engines_cache(bench, draft):
    bench.starts_quickly = True
    bench.slowdown = lambda speculation: 0.001
    engine_costs(bench, [draft], [2], [1, 4], PROMPTS)
    starts = [prompt[:4] for trials in bench.trials.values() for trial in trials for prompt in prompts_in(trial)]
    assert len(set(starts)) == len(starts) == 3 * (1 + 4)


def test_timed_rounds_differ_in_more_than_their_number():
    long = [(1, 2, 2, 2, *prompt) for prompt in PROMPTS]
    assert len({prompt[4:] for prompt in itertools.islice(number_prompts(long), 32)}) == 32


@pytest.mark.parametrize(("first", "can_pay"), [(1, False), (0, True)])
def test_the_plan_times_only_a_close_call_again(bench, draft, first, can_pay):
    bench.row = first
    bench.row_at["Timing rounds again"] = 50
    costs = engine_costs(bench, [draft], [1], [1], PROMPTS, is_close=lambda each: is_close_call(each, 0.75, TOKENS))
    assert level_plan(1, costs[draft, 1], 0.75, TOKENS)["can_pay"] == can_pay
    assert ("Timing rounds again" in bench.trials) != can_pay


def test_the_fastest_depth_wins_and_the_replay_predicts_its_speedup(bench, draft):
    (tuned,) = tuner(bench).tune({draft: replays()}, [1]).values()
    assert tuned.setting == Setting(draft, Speculation(2))
    assert tuned.pays
    assert [(row["depth"], row["speculation"]["dtype"]) for row in tuned.timed] == [(2, None), (3, None), (2, "fp8")]
    assert all(row["predicted"] == pytest.approx(row["speedup"], rel=0.01) for row in tuned.timed[:2])
    assert Tuned.from_record(draft, tuned.record()) == tuned


def test_a_family_that_the_engine_would_quantise_wrongly_is_timed_only_as_stored(bench, saved_draft):
    (tuned,) = tuner(bench).tune({saved_draft("dspine"): replays()}, [1]).values()
    assert {row["speculation"]["dtype"] for row in tuned.timed} == {None}


def test_of_one_runs_checkpoints_only_the_best_replayed_one_is_served(bench, draft, tmp_path):
    worse = str(shutil.copytree(draft, tmp_path / "worse"))
    (tuned,) = tuner(bench).tune({draft: replays(), worse: replays(accepted=1)}, [1]).values()
    assert tuned.setting.draft == draft
    assert [row["speedup"] for row in tuned.timed if row["draft"] == worse] == [None]
    assert len({setting.draft for setting in bench.trials["Timing rounds"][0].settings if setting.draft}) == 1


def test_lookup_is_timed_without_a_replay_and_loses_to_a_faster_draft(bench, draft):
    assert not tuner(bench).tune({LOOKUP: []}, [1])[1].pays
    assert list(bench.trials) == ["Tuning"]
    assert tuner(bench).tune({LOOKUP: [], draft: replays()}, [1])[1].setting.draft == draft


def test_a_cut_is_tried_only_in_an_engine_that_cuts_chains(new_bench, draft):
    def first_timed(name):
        bench = new_bench(name)
        tuner(bench, depths=[3]).tune({draft: replays(accepted=1, sure=1)}, [1])
        return bench.trials["Tuning"][0].settings[1].speculation

    assert first_timed("vllm").min_confidence == 0
    assert first_timed("llama.cpp").min_confidence == 0.3


@pytest.mark.parametrize(("gain", "is_kept"), [(1.02, False), (1.04, True)])
def test_an_option_is_kept_only_if_it_is_clearly_faster(bench, draft, gain, is_kept):
    bench.sampling = Sampling(0.8)
    bench.slowdown = lambda speculation: 1 / gain if speculation.samples else 1
    assert tuner(bench).tune({draft: replays()}, [1])[1].setting.speculation.samples == is_kept


def test_a_setting_that_the_engine_fails_on_is_passed_over(bench, draft):
    bench.refuses = lambda setting: setting.speculation.depth == 2
    assert tuner(bench).tune({draft: replays()}, [1])[1].setting.speculation.depth == 3
    bench.refuses = lambda setting: setting != PLAIN
    with pytest.raises(UserError, match="failed with every setting"):
        tuner(bench).tune({draft: replays()}, [1])


def test_one_slow_timing_does_not_keep_every_other_depth_from_the_tuning():
    predicted = {Setting("draft", Speculation(depth)): speedup for depth, speedup in ((1, 1.45), (3, 1.15), (7, 0.9))}
    assert [each.speculation.depth for each in settings_to_time(predicted, {1, 3, 7}, [])] == [1, 3]


def test_a_hopeless_draft_is_timed_without_options():
    cut = Setting("draft", Speculation(3, min_confidence=0.5))
    chain = Setting("draft", Speculation(1))
    options = [[{"samples": True}]]
    assert settings_to_time({chain: 0.7, cut: 0.84}, {1}, options) == [cut, chain]
    assert len(settings_to_time({chain: 0.7, cut: 0.86}, {1}, options)) == 3


@pytest.mark.parametrize(("speedup", "is_timed_again"), [(1.02, False), (1.04, True), (1.19, True), (1.21, False)])
def test_only_a_narrow_win_is_timed_again_and_then_the_repeat_decides(bench, draft, speedup, is_timed_again):
    bench.row = 50
    (confirmed,) = tuner(bench).confirm({1: Tuned(Setting(draft, Speculation(3)), speedup, [])}).values()
    assert (confirmed.speedup < 1) if is_timed_again else (confirmed.speedup == speedup)


@pytest.mark.parametrize("fault", [None, "refused", "slower", "not offered"])
def test_one_command_gets_a_depth_per_batch_size_if_that_works_and_is_as_fast(new_bench, draft, fault):
    bench = new_bench("llama.cpp" if fault == "not offered" else "vllm")
    bench.row = 0.3
    bench.refuses = lambda setting: fault == "refused" and setting.speculation.schedule
    bench.follows_schedules = fault != "slower"
    tuned = tuner(bench, depths=[3]).tune({draft: replays()}, [1, 8])
    assert [each.pays for each in tuned.values()] == [True, False]
    served = tuner(bench).settings_to_serve(tuned)
    if fault:
        assert served == {1: tuned[1].setting, 8: PLAIN}
    else:
        assert served[1] == served[8] == Setting(draft, Speculation(3, schedule=((1, 1, 3), (2, 8, 0))))


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]])
def test_no_wave_of_the_tuning_repeats_a_prompt(bench, prompts):
    tuner(bench, prompts=prompts).tune({LOOKUP: []}, [8])
    sent = prompts_in(bench.trials["Tuning"][0])
    assert len(set(sent)) == len(sent) == 16
    assert {(prompt[:2], prompt[-2:]) for prompt in sent} == {((1, 2), (3, 4))}
    assert max(map(len, sent)) == len(prompts[0])


def test_the_tuning_takes_real_prompts_before_it_makes_any(bench):
    tuner(bench, prompts=PROMPTS[:2], spare=PROMPTS[2:]).tune({LOOKUP: []}, [2])
    assert prompts_in(bench.trials["Tuning"][0]) == PROMPTS
