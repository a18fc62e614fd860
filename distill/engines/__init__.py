"""Finds the serving engines. Each file in this folder that defines a subclass of `Engine` adds one."""

import copy
import functools
import importlib
import pkgutil
from typing import Any

from distill import Sampling, require
from distill.engines.base import Engine
from distill.engines.client import Client, ServerSettings
from distill.engines.server import Server


@functools.cache
def engines() -> dict[str, Engine]:
    """Return every engine by its name, in the order in which a model card lists them."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {engine.name: engine() for engine in sorted(Engine.__subclasses__(), key=lambda engine: engine.position)}


def engine_of(client: Client) -> str | None:
    """Return the name of the engine that a server says it is, or None."""
    names = {engine.server.owner: name for name, engine in engines().items() if engine.server}
    owners = (str(model.get("owned_by")) for model in client.models())
    return next((names[owner] for owner in owners if owner in names), None)


def sampling_fields(sampling: Sampling, engine: str | None) -> dict[str, Any]:
    """Return the fields of a request that make an engine sample as our loop does. With None, those that most take."""
    server = engines()[engine].server if engine else None
    return (server or Server).sampling_fields(sampling)


def connect(url: str, config: ServerSettings, engine: str | None) -> tuple[str, Client]:
    """Return the name of the engine at a URL, and a client for it. `engine` is needed if the server does not tell."""
    config = copy.copy(config)
    config.retries = 0  # A retry would spoil the timing.
    client = Client(url, config)
    servers = [name for name, each in engines().items() if each.server]
    told = engine_of(client)
    require(not (told and engine) or told == engine, f"serve.engine is {engine}, and {client.root} is {told}.")
    require((told or engine) in servers, f"{client.root} does not say which engine it is. Set serve.engine.")
    return str(told or engine), client
