"""Finds the serving engines. Each file in this folder that defines a subclass of `Engine` adds one."""

import copy
import functools
import importlib
import pkgutil

from distill import require
from distill.engines.base import Engine
from distill.engines.client import Client, ServerSettings


@functools.cache
def engines() -> dict[str, Engine]:
    """Return every engine by its name, in the order in which a model card lists them."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {engine.name: engine() for engine in sorted(Engine.__subclasses__(), key=lambda engine: engine.position)}


def connect(url: str, config: ServerSettings, engine: str | None) -> tuple[str, Client]:
    """Return the name of the engine at a URL, and a client for it. `engine` is needed if the server does not tell."""
    config = copy.copy(config)
    config.retries = 0  # A retry would spoil the timing.
    client = Client(url, config)
    owners = [model.get("owned_by") for model in client.models()]
    servers = {name: each.server for name, each in engines().items() if each.server}
    told = next((name for owner in owners for name, server in servers.items() if server.owner == owner), None)
    require(not (told and engine) or told == engine, f"serve.engine is {engine}, and {client.root} is {told}.")
    require((told or engine) in servers, f"{client.root} does not say which engine it is. Set serve.engine.")
    return str(told or engine), client
