"""Shows progress bars with the time left, in a terminal or in a batch job's log."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(label: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30
    if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK") != "0":
        options["disable"] = True
    return tqdm(items, desc=label, mininterval=interval, maxinterval=60, smoothing=0, dynamic_ncols=True, **options)
