"""Makes training run out of memory, as a GPU would, in the middle of a pass."""

from typing import NamedTuple

import torch

from distill.objectives.loss import Loss


class Shortage(NamedTuple):
    """One rank lacks the memory for more than `anchors` anchors, once it has run `after` micro-batches."""

    anchors: int
    backward: bool = False
    after: int = 0
    rank: int = 0

    def install(self, replace=setattr):
        real = Loss.__call__
        calls = []

        def fail(*_):
            raise torch.OutOfMemoryError

        def short(loss, drafter, batch, *arguments):
            calls.append(None)
            result = real(loss, drafter, batch, *arguments)
            if len(calls) > self.after and len(batch.anchors) > self.anchors:
                if not self.backward:
                    fail()
                first = next(parameter for parameter in drafter.parameters() if parameter.requires_grad)
                hook = first.register_hook(
                    lambda _: (hook.remove(), fail())
                )  # The later layers have gradients by then.
            return result

        replace(Loss, "__call__", short)
