from distill.runtime.cpu.compiled import library, loaded  # noqa: F401  # HANDOVER
