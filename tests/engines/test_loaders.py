"""Our drafts, commands and requests against the parsers, configs and loaders in vLLM's and SGLang's own wheels."""

import json
import shlex
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
from transformers.models.auto import modeling_auto

from conf.compose import compose_config
from conf.schema import ServeConfig
from distill import Sampling
from distill.drafters import read_tensors, saved_traits, shipped_families
from distill.drafters.block import Dflash2Recipe, DflashRecipe, DsparkRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.mtp import MtpRecipe
from distill.engines import engines
from distill.engines.launch import Speculation
from distill.engines.waves import EngineRequest
from distill.targets import Pretrained
from eval.inputs import Inputs
from tests import architectures, exports, served, tiny
from tests.engines import wheels
from tests.engines.asking import card_command, launch_command
from train.data.own_servers import OwnServers
from train.data.remote import server_command

pytestmark = pytest.mark.engines
ENGINES = list(wheels.VERSIONS)
TAPS = [1, 3, 5]
# An engine takes these from the target.
SHARED = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight", "mask_embedding")
SIZES = {"gemma4_text": {"head_dim": 32}, "deepseek_v3": {"num_hidden_layers": 6}}
SIZES["deepseek_v3"] |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}  # As published.


class FourTaps(Eagle3Recipe):
    def feature_layers(self, target):
        return 1, 2, 3, 5


class Variants(tiny.VariantRecipe):
    def new(self, target, corpus):
        draft = super().new(target, corpus)
        draft.config.use_sliding_window = True  # As published ones have it.
        return draft


# Each draft's target and recipe.
DRAFTS = {
    "eagle3": ("llama", Eagle3Recipe(taps=TAPS)),
    "eagle3-reduced": ("llama", Eagle3Recipe(taps=TAPS, vocab_size=100)),
    "eagle3-window": ("llama", Eagle3Recipe(taps=TAPS, window=16)),
    "eagle3-norms": ("llama", Eagle3Recipe(taps=TAPS, fc_norm=True, norm_output=True)),
    "eagle3-four-taps": ("llama", FourTaps()),
    "eagle3-variants": ("llama", Variants()),
    **{f"eagle3-deepseek-{tap}": ("deepseek_v3", Eagle3Recipe(taps=[tap, 4, 5])) for tap in range(4)},
    "dflash": ("llama", DflashRecipe(layers=2)),
    "dflash-one-tap": ("llama", DflashRecipe(layers=2, taps=[3])),
    "dflash-reduced": ("llama", DflashRecipe(layers=2, vocab_size=100)),
    "dflash-window": ("llama", DflashRecipe(layers=2, window=16)),
    "dflash-mixed": ("llama", exports.MixedDflash(layers=2)),
    "dflash2": ("llama", Dflash2Recipe(layers=2, selector_rank=32)),
    "dflash2-window": ("llama", Dflash2Recipe(layers=2, selector_rank=32, window=16)),
    "dspark": ("llama", DsparkRecipe(layers=2, markov_rank=32)),
    "dspark-reduced": ("llama", DsparkRecipe(layers=2, markov_rank=32, vocab_size=100)),
    "dspark-window": ("llama", DsparkRecipe(layers=2, markov_rank=32, window=16)),
    "dspark-mixed": ("llama", tiny.WindowedRecipe(layers=2, depth=3, markov_rank=32)),
    "dspark-gemma": ("gemma4_text", DsparkRecipe(layers=2, markov_rank=32)),
    "dspine": ("llama", DspineRecipe(layers=2, message_dim=32)),
    "dspine-window": ("llama", DspineRecipe(layers=2, message_dim=32, window=16)),
    "lm": ("llama", LmRecipe(layers=2)),
    "mtp": ("qwen3_next", MtpRecipe()),
    **{f"mtp-{kind}": (kind, MtpRecipe()) for kind in ("qwen3_5_text", "deepseek_v3", "glm4_moe")},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Return a function from a draft's name to its folder and its target."""
    root = tmp_path_factory.mktemp("drafts")

    @cache
    def target_of(kind):
        if kind == "llama":
            return tiny.load_target(served.save_target(root / kind))
        return tiny.load_target(architectures.save(root / kind, kind, **SIZES.get(kind, {})))

    @cache
    def draft_of(name):
        kind, recipe = DRAFTS[name]
        target = target_of(kind)
        return exports.save(root / name, target, recipe), target.pretrained

    return draft_of


def cases():
    for name, (_, recipe) in DRAFTS.items():
        is_tapped = hasattr(recipe, "taps")
        for engine in ENGINES:
            forms = ["best", "native"]
            forms += ["speculators"] if is_tapped and "speculators" in engines()[engine].formats else []
            forms += ["earlier"] if isinstance(recipe, Eagle3Recipe) else []
            yield from ((engine, name, form) for form in forms)


@pytest.mark.parametrize(("engine", "name", "form"), sorted(cases()))
def test_the_cards_command_loads_the_draft_that_was_trained(reader, made, tmp_path, engine, name, form):
    folder, target = made(name)
    draft = saved_traits(str(folder), target)
    limits = engines()[engine].limits(draft, target, exports.DEPTH)
    if limits.refused or any("vocabulary" in text for text in limits.ignored):
        pytest.skip(f"the card says that {engine} does not serve it as it is")
    if form != "best":
        folder = exports.export(folder, target, "speculators" if form == "speculators" else "native")
    if form == "earlier":
        folder = exports.as_first_saved(folder.rename(tmp_path / "earlier"))
    command, folder = card_command(engine, folder, target)

    parsed = reader(engine).ask("parse", command=command)
    assert (parsed["depth"], parsed["quantised"]) == (exports.DEPTH, False)
    loaded = reader(engine).ask("load", command=command)
    assert [each for each in loaded["unset"] if not each.endswith(SHARED)] == []
    # SGLang builds the confidence head only for adaptive verification. The target's norm is there for llama.cpp.
    spare = ("confidence_head.",) if engine == "sglang" else ()
    spare += ("model.norm.",) if draft.native else ()
    assert [each for each in loaded["unused"] if not each.endswith(SHARED) and not each.startswith(spare)] == []
    if not draft.layout:
        return

    assert parsed["taps"] == list(draft.layout.taps)
    kinds = getattr(draft.config, "layer_types", None) or ["full_attention"]
    assert loaded["windows"] == [draft.config.sliding_window if "sliding" in kind else None for kind in kinds]
    assert loaded["causal"] == (draft.layout.causal_layers(draft.config) if draft.parallel else [True])
    tensors, vocabulary = read_tensors(Pretrained(str(folder)), target.config.vocab_size)
    assert (loaded["tokens"] or list(range(target.config.vocab_size))) == vocabulary.tolist()
    if "lm_head.weight" in tensors:
        assert "lm_head.weight" not in loaded["unused"]
    if engine == "vllm":
        assert loaded["keeps_embedding"] == ("embed_tokens.weight" in tensors)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["eagle3", "eagle3-window", "dflash", "dflash2", "dspark", "dspine", "lm", "mtp"])
def test_every_setting_of_the_tuning_is_taken(reader, made, engine, name):
    folder, target = made(name)
    tuned = engines()[engine]
    draft = saved_traits(str(folder), target)
    if not tuned.support(draft):
        pytest.skip(f"{engine} does not serve it")
    options = [{"dtype": dtype} for dtype in tuned.dtypes if tuned.quantises(draft)] + tuned.sampling_options(draft)
    options += [{"schedule": ((1, 4, 3), (5, 200, 0))}] if tuned.schedules(draft) else []
    settings = [Speculation(1), Speculation(7), *(Speculation(3, **option) for option in options)]
    for speculation in settings:
        parsed = reader(engine).ask("parse", command=launch_command(engine, folder, target, speculation))
        assert (parsed["depth"], parsed["quantised"]) == (speculation.depth, bool(speculation.dtype)), speculation
    sampled, _ = card_command(engine, folder, target, samples=True, verifies_blocks=True)
    assert reader(engine).ask("parse", command=sampled)["depth"] == exports.DEPTH


@pytest.mark.parametrize("engine", ENGINES)
def test_the_baseline_and_the_lookup_are_taken(reader, made, engine):
    target = made("eagle3")[1]
    assert not reader(engine).ask("parse", command=launch_command(engine, None, target, Speculation())).get("method")
    parsed = reader(engine).ask("parse", command=launch_command(engine, None, target, Speculation(3, lookup=2)))
    assert (parsed["method"].lower(), parsed["depth"], parsed.get("breadth", 1)) == ("ngram", 3, 1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["eagle3", "dflash", "lm"])
def test_a_draft_stays_as_stored_beside_a_target_that_the_engine_quantises(reader, made, engine, name):
    users = ["--quantization", "fp8_per_tensor" if engine == "vllm" else "fp8"]
    command = launch_command(engine, *made(name), Speculation(3), users=users)
    assert not reader(engine).ask("parse", command=command)["quantised"]


def test_sglang_takes_the_limit_on_its_pool(reader, made):
    command, _ = card_command("sglang", *made("eagle3"))
    assert reader("sglang").ask("parse", command=command)["pool"] == int(
        exports.value_of("--max-total-tokens", command)
    )


@pytest.mark.parametrize(("heads", "fits"), [(4, True), (3, False)])
def test_vllm_splits_a_standalone_draft_even_when_told_not_to(reader, made, tmp_path, heads, fits):
    target = made("lm")[1]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "hidden_size": 96, "head_dim": 32}
    folder = tiny.save_model(tmp_path, tokens=target.config.vocab_size, **sizes)
    target.copy_tokenizer(folder)
    host = engines()["vllm"].host(target, ServeConfig(engine="vllm", launch=True, args="-tp 2"))
    assert (not engines()["vllm"].limits(saved_traits(str(folder), target), target, 3, host=host).refused) == fits

    settings = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3}
    command = ["vllm", "serve", target.name, "-tp", "2", "--distributed-executor-backend", "mp"]
    command += ["--speculative-config", json.dumps(settings | {"draft_tensor_parallel_size": 1})]
    if fits:
        assert reader("vllm").ask("load", command=command)["unset"] == []
    else:
        with pytest.raises(RuntimeError, match="3 is not divisible by 2"):
            reader("vllm").ask("load", command=command)


def test_vllm_takes_the_command_for_hidden_states(reader, made, small_job):
    config = compose_config([*small_job, "data.max_prompt_tokens=100", "replies.max_new_tokens=20", "serve.args=-tp 2"])
    source = replace(made("eagle3")[1], revision="main", trust_remote_code=True)
    command = [*shlex.split(server_command(source, [*TAPS, 6], config)), "--distributed-executor-backend", "mp"]
    parsed = reader("vllm").ask("parse", command=command)
    assert (parsed["taps"], parsed["context"], parsed["devices"]) == ([*TAPS, 6], 122, 2)


def test_vllm_takes_the_commands_of_the_servers_that_a_job_starts(reader, made, small_job, tmp_path):
    sizes = "data.max_prompt_tokens=100", "replies.max_new_tokens=20", "server.concurrency=256", "features.devices=2"
    program = f"serve.command={wheels.python_with('vllm')}"
    flags = "serve.args=--distributed-executor-backend mp --enable-prefix-caching"
    target = f"target.model={made('eagle3')[1].name}"
    config = compose_config([*small_job, *sizes, target, "features.mode=engine", program, flags])
    servers = OwnServers(Inputs(config, ends_only=True), [*TAPS, 6], tmp_path)
    plain, states = (reader("vllm").ask("parse", command=servers.command(folder)) for folder in (None, tmp_path))
    assert (plain["context"], plain["devices"], plain["slots"], plain["reuses_prefixes"]) == (122, 2, 256, True)
    assert "method" not in plain
    assert (states["context"], states["devices"], states["reuses_prefixes"]) == (122, 2, False)
    assert (states["method"], states["taps"]) == ("extract_hidden_states", [*TAPS, 6])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7), Sampling(0.7, 0.9, 40)])
def test_a_timed_request_samples_as_our_loop_does(reader, engine, sampling):
    client = Mock()
    client.model.return_value = "model"
    client.json.return_value = {"output_ids": [5], "choices": [{"token_ids": [5]}], "meta_info": {}}
    engines()[engine].generate(client, EngineRequest((1, 2), sampling, max_new_tokens=8, seed=7))
    found = reader(engine).ask("request", body=client.json.call_args.args[1])
    assert (found["seed"], found["unknown"], found["min_p"], found["repetition_penalty"]) == (None, [], 0, 1)
    if sampling.greedy:
        assert found["temperature"] == 0 or found["top_k"] == 1
    else:
        top_k = found["top_k"] if 0 < found["top_k"] < 10**6 else 0  # Each engine has its own value for all tokens.
        assert Sampling(found["temperature"], found["top_p"], top_k) == sampling


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_the_targets_that_we_call_open_or_closed_are_so(reader, engine, family):
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    draft = shipped_families()[family][1]
    opened, closed = engines()[engine].tapped_targets(draft)
    kinds = [*opened, *closed]
    found = [k for k in kinds if reader(engine).ask("gives_taps", architecture=classes[k], parallel=draft.parallel)]
    assert found == list(opened)
