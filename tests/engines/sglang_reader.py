# ruff: noqa: E402
"""Gives our commands, drafts and requests to SGLang's own parser, configs and loaders. No kernel runs."""

import tempfile
from types import SimpleNamespace
from unittest import mock

from reader import answer_questions, stand_in_for, traced_load

stand_in_for("torchvision", "sgl_kernel", "vllm")

from sglang.srt import distributed, runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import resolve_spec_aux_hidden_state_config
from sglang.srt.model_loader.loader import _initialize_model
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.model_loader.weight_utils import safetensors_weights_iterator
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def published(command):
    """Parse, resolve and check a command's flags, and make them this process's settings."""
    flags = command[command.index("--model-path") :]
    # A hybrid's prefix cache needs a real GPU.
    arguments = prepare_server_args([*flags, "--device", "cuda", "--disable-radix-cache"])
    arguments.resolve_once()
    arguments.check_server_args()
    runtime_context.reset_context()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    return arguments


def draft_config(arguments):
    path = runtime_context.get_spec().speculative_draft_model_path
    return ModelConfig.from_server_args(arguments, model_path=path, is_draft_model=True)


def parse(command):
    arguments = published(command)
    speculation = runtime_context.get_spec()
    found = {
        "method": speculation.speculative_algorithm,
        "depth": (speculation.speculative_num_draft_tokens or 1) - 1,
        "breadth": speculation.speculative_eagle_topk,
        "pool": runtime_context.get_schedule().max_total_tokens,
    }
    if speculation.speculative_draft_model_path:
        found["quantised"] = draft_config(arguments).quantization is not None
        found["taps"] = taps(arguments)
    return found


def taps(arguments):
    """Return the layers whose inputs the target's class would capture for the draft."""
    config = ModelConfig.from_server_args(arguments)
    asked = resolve_spec_aux_hidden_state_config(
        server_args=arguments,
        model_config=config,
        spec_algorithm=SpeculativeAlgorithm.from_string(runtime_context.get_spec().speculative_algorithm),
        is_draft_worker=False,
    )
    kind = get_model_architecture(config)[0]
    model = mock.MagicMock(config=config.hf_config, model=SimpleNamespace())
    if asked.eagle_use_aux_hidden_state:
        kind.set_eagle3_layers_to_capture(model, asked.eagle_aux_hidden_state_layer_ids)
    elif asked.dflash_use_aux_hidden_state:
        kind.set_dflash_layers_to_capture(model, asked.dflash_target_layer_ids)
    else:
        return None
    return sorted(model.model.layers_to_capture)  # Each layer looks itself up in this list.


def load(command):
    """Build the command's draft and load its weights."""
    config = draft_config(published(command))
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        try:
            model = _initialize_model(config, LoadConfig())
            weights = safetensors_weights_iterator([f"{config.model_path}/model.safetensors"])
            return traced_load(model, config.model_path, lambda: model.load_weights(weights)) | describe(model)
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def describe(model):
    attentions = [module for module in model.modules() if isinstance(module, RadixAttention)]
    tokens = getattr(model, "hot_token_id", None)
    return {
        # Its size counts the keys before the query's own.
        "windows": [each.sliding_window_size + 1 or None for each in attentions],
        "causal": [each.attn_type == AttentionType.DECODER for each in attentions],
        "tokens": tokens if tokens is None else tokens.tolist(),
    }


def request(body):
    parsed = GenerateReqInput(**body)
    parsed.normalize_batch_and_arguments()
    sampling = SamplingParams(**parsed.sampling_params)
    sampling.normalize(None)
    sampling.verify(1000)
    found = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    return found | {"seed": sampling.sampling_seed, "unknown": []}  # Both classes refuse an unknown field.


def gives_taps(architecture, parallel):
    kind = ModelRegistry.models.get(architecture)
    return hasattr(kind, "set_dflash_layers_to_capture" if parallel else "set_eagle3_layers_to_capture")


if __name__ == "__main__":
    answer_questions(parse, load, request, gives_taps)
