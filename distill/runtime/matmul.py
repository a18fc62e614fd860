from distill.runtime.cpu.matmul import fastest_products, products  # noqa: F401  # HANDOVER
