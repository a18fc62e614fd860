"""Runs torchrun, but gives the ranks SAVE_SECONDS to save after a signal. In torch 2.11 it always gives 30."""

import os
import signal

from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.run import main

_close = PContext.close


def close(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
    """Stop the ranks. No signal is named if one of them has failed, and then the others cannot save."""
    _close(self, death_sig, int(os.environ["SAVE_SECONDS"]) if death_sig else timeout)


if __name__ == "__main__":
    PContext.close = close  # type: ignore[method-assign]
    main()
