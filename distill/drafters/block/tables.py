"""HANDOVER"""

from distill.drafters.tables import EMBEDDING, HEAD, MASK, TABLES
from distill.targets import Pretrained


def ignored_tables(engine: str, family: str, target: Pretrained) -> tuple[str, ...]:
    if engine == "sglang" and family == "dspark" and target.config.model_type == "gemma4_text":
        return HEAD, MASK  # An export's embedding is the very one that SGLang gives it.
    if engine == "sglang":
        return {"dflash": (EMBEDDING,), "dflash2": (EMBEDDING, HEAD)}.get(family, TABLES)
    if engine == "vllm" and family == "dspark":
        return (MASK,)
    return TABLES if engine == "transformers" else ()
