# HANDOVER
from typing import Any

from omegaconf import OmegaConf

from conf.compose import build_config


def to_config(composed: Any) -> Any:
    return build_config(
        composed, OmegaConf.create({"runtime": {"config_sources": [], "choices": {}}, "overrides": {"task": []}})
    )
