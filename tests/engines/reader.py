"""What vllm_reader.py and sglang_reader.py share. They run in an engine's environment, and import nothing of ours."""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __name__=spec.name, __spec__=spec)

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """Let an engine import packages of kernels and image code, which are not installed and which no test calls."""
    importlib.import_module("transformers")  # It must first see that they are absent.
    sys.meta_path.append(_Absent(packages))


def answer_questions(*functions):
    """For each line of JSON on standard input, call the function that it names, and print the result or the error."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The engines log to standard output.
    named = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"result": named[name](**arguments)}
        except (Exception, SystemExit):
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


def traced_load(model, folder, load):
    """Call `load`, and name the parameters that it left unset and the stored tensors that reached no parameter.

    Engines skip unknown names in silence, and stack matrices, so a tensor is looked for by the values of its rows.
    """
    parameters = {name: each.data for name, each in model.named_parameters() if each.is_floating_point()}
    for parameter in parameters.values():
        parameter.fill_(torch.nan)
    load()
    loaded = set().union(*map(_rows, parameters.values()))
    stored = load_file(Path(folder, "model.safetensors"))
    return {
        "unset": [name for name, parameter in parameters.items() if parameter.isnan().any()],
        "unused": [name for name, tensor in stored.items() if tensor.is_floating_point() and _rows(tensor) - loaded],
    }


def _rows(tensor):
    rounded = tensor.to(torch.bfloat16).view(torch.int16)
    return {row.tobytes() for row in rounded.reshape(-1, tensor.shape[-1] if tensor.ndim else 1).numpy()}
