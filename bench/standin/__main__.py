"""Runs a module on the stand-in, as `python -m` would: `python -m bench.standin pytest -m gpu`."""

import runpy
import sys

from bench.standin import install

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
