# ruff: noqa: E402
"""Gives our commands, drafts and requests to vLLM's own parser, configs and loaders. No compiled kernel runs."""

import os
import runpy
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

from reader import answer_questions, stand_in_for, traced_load

os.environ["VLLM_TARGET_DEVICE"] = "cpu"
stand_in_for("torchvision")

import vllm_forward
from safetensors.torch import load_file, save_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import ModelRegistry, registry
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.model_executor.models.utils import get_draft_quant_config
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.dspine.speculator import DSpineSpeculator, _maybe_override_dspine_config
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config


class Loaded(Exception):
    """Ends vLLM's loading once the draft has its weights, since the next steps need the target."""


def config_of(command):
    """Run a command up to the start of the server, and return its config."""
    module = "vllm.entrypoints.cli.main"
    if command[1] == "-m":
        module = command[2]
        command = command[2:]
    parsed = []
    with mock.patch.object(sys, "argv", command), mock.patch.object(ServeSubcommand, "cmd", parsed.append):
        runpy.run_module(module, run_name="__main__")
    (arguments,) = parsed
    arguments.model = arguments.model_tag
    arguments.enforce_eager = True
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def parse(command):
    config = config_of(command)
    found = {
        "context": config.model_config.max_model_len,
        "batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "devices": config.parallel_config.tensor_parallel_size,
        "slots": config.scheduler_config.max_num_seqs,
        "reuses_prefixes": config.cache_config.enable_prefix_caching,
    }
    if speculation := config.speculative_config:
        quantisation = get_draft_quant_config(config)
        found["method"] = speculation.method
        found["depth"] = speculation.num_speculative_tokens
        found["taps"] = get_eagle3_aux_layers_from_config(speculation)
        found["quantised"] = quantisation is not None
    return found


def load(command, then=None):
    """Build the command's draft and load its weights, as the first rank does. `then` gets it with its speculator."""
    config = config_of(command)
    speculation = config.speculative_config
    real_load = DefaultModelLoader.load_weights
    found = {}

    def load_and_stop(loader, model, model_config):
        found.update(traced_load(model, model_config.model, lambda: real_load(loader, model, model_config)))
        found.update(describe(model))
        if then:
            then(model, speculator)
        raise Loaded

    speculator = object.__new__(resolve_obj_by_qualname(speculation.speculator_config.speculator_class))
    speculator.vllm_config = config
    speculator.speculative_config = speculation
    speculator.draft_model_config = speculation.draft_model_config
    if isinstance(speculator, DSpineSpeculator):  # Its constructor does this, and then asks for a GPU.
        _maybe_override_dspine_config(speculation.draft_model_config.hf_config)
    with first_rank(config), mock.patch.object(DefaultModelLoader, "load_weights", load_and_stop):
        try:
            speculator.load_draft_model(None, set())
        except Loaded:
            return found


def propose(command, path):
    """Run the command's draft on the tensors in a file, and replace them with what it computes."""

    def run(model, speculator):
        found = vllm_forward.propose(model, speculator, load_file(path))
        save_file({name: tensor.contiguous() for name, tensor in found.items()}, path)

    load(command, then=run)


def describe(model):
    attentions = [module for name, module in model.named_modules() if name.endswith("self_attn")]
    offsets = getattr(model, "draft_id_to_target_id", None)
    return {
        "windows": [each.attn.sliding_window for each in attentions if hasattr(each, "attn")],
        "causal": [getattr(each, "causal", True) for each in attentions],
        "tokens": offsets if offsets is None else [index + offset for index, offset in enumerate(offsets.tolist())],
        "keeps_embedding": getattr(model, "has_own_embed_tokens", False),
    }


@contextmanager
def first_rank(config):
    """Start a process group of one, which claims to have as many ranks as the config asks for."""
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        with mock.patch.multiple(config.parallel_config, tensor_parallel_size=1, world_size=1):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(1)
        try:
            with mock.patch.object(
                distributed.get_tp_group(), "world_size", config.parallel_config.tensor_parallel_size
            ):
                yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def request(body):
    parsed = CompletionRequest(**body)
    defaults = {"repetition_penalty": 1.3, "top_k": 20, "top_p": 0.5, "min_p": 0.2}  # As a generation config gives.
    sampling = parsed.to_sampling_params(parsed.max_tokens, defaults)
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"
    return {name: getattr(sampling, name) for name in names} | {"unknown": list(parsed.model_extra)}


def gives_taps(architecture, parallel):
    return supports_eagle3(ModelRegistry.models[architecture].load_model_cls())


if __name__ == "__main__":
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)  # It asks for kernels.
    registry._run_in_subprocess = lambda inspect: inspect()  # Another process would lack the stand-ins.
    answer_questions(parse, load, propose, request, gives_taps)
