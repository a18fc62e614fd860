"""The `draftsmith` script. Unlike `python -m`, it works where the user's own train.py would shadow our package."""

import sys

from draftsmith.imports import import_ours

COMMANDS = {
    "distill": "train.distill",
    "prepare": "train.prepare",
    "eval": "eval.run",
    "plan": "eval.plan",
    "export": "train.export",
    "engine": "eval.engine",
}
_USAGE = f"Usage: draftsmith <{'|'.join(COMMANDS)}> [key=value ...]"


def main() -> None:
    """Run the command that the first argument names, with the other arguments as its overrides."""
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command in ("-h", "--help"):
        print(_USAGE)
    elif command in COMMANDS:
        import_ours(COMMANDS[command]).main()
    else:
        sys.exit(_USAGE)
