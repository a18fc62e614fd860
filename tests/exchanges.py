"""Shows what FSDP2 sends between the ranks of a job in another process."""

import torch.distributed as dist


class ExchangePrinter:
    """Takes the place of a `Fault`, and prints each of FSDP2's collectives on rank 0 with its dtype."""

    rank = 0

    def install(self):
        for word, name in (("gather", "all_gather_single"), ("reduce", "reduce_scatter_single")):
            setattr(dist, name, printing(word, getattr(dist, name)))


def printing(word, real):
    def call(*tensors, **named):
        print(f"exchange: {word} {(tensors[0] if tensors else named['output']).dtype}", flush=True)
        return real(*tensors, **named)

    return call
