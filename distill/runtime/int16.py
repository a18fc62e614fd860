from distill.runtime.cpu.int16 import Int16Linear  # noqa: F401  # HANDOVER
