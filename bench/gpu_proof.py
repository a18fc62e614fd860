"""Proves the product on one GPU of 80 GB with no network, in parts that each end within `--minutes`.

Where a part times several ways, it names the fastest, which should be the default. To check the logic without a GPU:
python -m bench.standin bench.gpu_proof --tiny
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import transformers

from bench import standin
from bench.proof import jobs, passes, paths, replies, steps, suite
from bench.proof.base import Setup
from bench.proof.running import run_part

PARTS = {
    "tests": suite.PART,
    "replies": replies.PART,
    "jobs": jobs.PART,
    "passes": passes.PART,
    "steps": steps.PART,
    "paths-eagle3": paths.part("eagle3"),
    "paths-dflash": paths.part("dflash"),
}
_START_SECONDS = 30  # For the imports.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(PARTS)}; by default all, in turn")
    parser.add_argument("--minutes", type=float, default=8.5, help="for each part (8.5)")
    parser.add_argument("--tiny", action="store_true", help="only check the logic")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{', '.join(sorted(unknown))} is no part. Use {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. To check the logic, run python -m bench.standin bench.gpu_proof --tiny")
    if standin.is_installed() and not options.tiny:
        parser.error("The stand-in computes on the CPU. Add --tiny.")
    os.environ["HF_HUB_OFFLINE"] = "1"  # For the rows' processes.
    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {torch.cuda.get_device_name()}")
    if options.tiny:
        print("At this size the figures mean nothing.")
    failed = []
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            if not run_part(PARTS[name], Setup(Path(folder), options.tiny), 60 * options.minutes - _START_SECONDS):
                failed.append(name)
    if failed:
        raise SystemExit(f"Rows failed in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
