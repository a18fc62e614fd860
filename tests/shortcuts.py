"""Spares the many whole jobs in the tests some work that most do not check. The marker `in_full` switches that off."""

import gc


def take(patch):
    patch("eval.report.plots.plots", lambda report: ())
    patch("eval.select.STARTS", 1)
    patch("eval.select.REPEATS", 2)
    patch("train.plan.REPEATS", 2)
    # Hydra composes each config one more time, only to see if a file asks for a sweep.
    patch("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)


def freeze_heap():
    """Every collection would otherwise walk all of torch and transformers."""
    gc.collect()
    gc.freeze()
