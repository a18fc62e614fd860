"""Finds the serving engines. A file in this folder adds one by holding it as `ENGINE`.

Importing this package loads no engine, and so neither the drafters nor transformers.
"""

import copy
import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from distill import Sampling, require
from distill.engines.client import Client, ServerSettings
from distill.engines.waves import usual_sampling_fields, usual_terms_fields
from distill.marks import Terms

if TYPE_CHECKING:
    from distill.engines.base import Engine


@functools.cache
def engines() -> dict[str, "Engine"]:
    """Return every engine by its name, in the order in which a model card lists them."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    found = [module.ENGINE for module in modules if hasattr(module, "ENGINE")]
    return {engine.name: engine for engine in sorted(found, key=lambda engine: engine.position)}


def engine_of(client: Client) -> str | None:
    """Return the name of the engine that a server says it is, or None."""
    names = {engine.owner: name for name, engine in engines().items() if engine.has_server}
    owners = (str(model.get("owned_by")) for model in client.models())
    return next((names[owner] for owner in owners if owner in names), None)


def sampling_fields(sampling: Sampling, engine: str | None) -> dict[str, Any]:
    """Return the fields of a request that make an engine sample as our loop does. With None, those that most take."""
    return engines()[engine].sampling_fields(sampling) if engine else usual_sampling_fields(sampling)


def terms_fields(terms: Terms, engine: str | None, client: Client) -> dict[str, Any]:
    """Return the fields of a request that give an engine these terms. With None, those of OpenAI's API."""
    return engines()[engine].terms_fields(client, terms) if engine else usual_terms_fields(terms)


def connect(url: str, config: ServerSettings, engine: str | None) -> tuple[str, Client]:
    """Return the name of the engine at a URL, and a client for it. `engine` is needed if the server does not tell."""
    config = copy.copy(config)
    config.retries = 0  # A retry would spoil the timing.
    client = Client(url, config)
    servers = [name for name, each in engines().items() if each.has_server]
    told = engine_of(client)
    require(not (told and engine) or told == engine, f"serve.engine is {engine}, and {client.root} is {told}.")
    require((told or engine) in servers, f"{client.root} does not say which engine it is. Set serve.engine.")
    return str(told or engine), client
