from distill.runtime.cpu.fused import use_fast_kernels, with_rounded_products  # noqa: F401  # HANDOVER
