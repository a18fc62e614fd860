"""Says which of a block drafter's own tables each engine passes over in favour of the target's."""

from distill.drafters.tables import EMBEDDING, HEAD, MASK, TABLES


def ignored_tables(engine: str, family: str) -> tuple[str, ...]:
    if engine == "sglang":
        return {"dflash": (EMBEDDING,), "dflash2": (EMBEDDING, HEAD)}.get(family, TABLES)
    if engine == "vllm" and family == "dspark":
        return (MASK,)
    return TABLES if engine == "transformers" else ()
