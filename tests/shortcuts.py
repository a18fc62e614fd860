"""Spares the many whole jobs in the tests some work that most do not check. The marker `in_full` switches that off."""

import gc


def take(patch):
    patch("eval.report.plots.plots", lambda report: ())
    patch("eval.select.STARTS", 1)
    patch("eval.select.REPEATS", 2)
    patch("train.plan.REPEATS", 2)


def freeze_heap():
    """Every collection would otherwise walk all of torch and transformers."""
    gc.collect()
    gc.freeze()
