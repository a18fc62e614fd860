"""The `draftsmith` script. Unlike `python -m`, it works where the user's own train.py would shadow our package."""

import sys

from draftsmith.imports import import_ours


def main() -> None:
    """Run the command that the first argument names, with the other arguments as its overrides."""
    texts = import_ours("conf.help")
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if texts.asks_for_help([name]):
        print(texts.overview())
    elif not name:
        sys.exit(texts.overview())
    elif name not in texts.COMMANDS:
        sys.exit(f"Error: there is no command {name}.\n\n{texts.overview()}")
    elif texts.asks_for_help(sys.argv[1:]):  # Answered here, since a command's module takes seconds to import.
        import_ours("conf.schema")
        print(texts.command_help(name))
    else:
        import_ours(texts.COMMANDS[name].module).main()
