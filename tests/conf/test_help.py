"""`--help` of the script and of each command."""

import importlib
import re
import shlex
import subprocess
import sys

import pytest

from conf.compose import compose_config
from conf.help import COMMANDS, command_help
from conf.keys import flatten


def test_the_overview_lists_every_command_without_importing_torch(tmp_path):
    script = [sys.executable, "-X", "importtime", "-m", "draftsmith", "--help"]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"^  (\w+)  +[A-Z]", done.stdout, re.MULTILINE) == list(COMMANDS)
    assert "torch" not in done.stderr


@pytest.mark.parametrize("arguments", [[], ["train"]])
def test_no_command_or_an_unknown_one_fails_with_the_overview(command, arguments):
    with pytest.raises(SystemExit, match="Commands:"):
        command(*arguments)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_script_and_the_module_give_the_commands_help(command, capsys, monkeypatch, name):
    command(name, "seed=1", "--help")
    module = importlib.import_module(COMMANDS[name].module)
    monkeypatch.setattr(sys, "argv", [module.__file__, "-h"])  # As `python -m` sets it.
    module.main()
    assert capsys.readouterr().out == 2 * f"{command_help(name)}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_names_only_keys_that_exist_with_their_real_defaults(name):
    default = compose_config([])
    text = command_help(name)
    keys = flatten(default).keys() | {"data.fields", "data.fields.prompt"}
    sections = "|".join(vars(default))
    named = set(re.findall(rf"(?<![\w/])(?:{sections})(?:\.\w+)+", text.replace(f"-m {COMMANDS[name].module}", "")))
    assert named - {"plan.json"} <= keys

    table = text.partition("Main keys")[2].partition("\n\n")[0]
    shown = re.findall(r"^  (\S+)", table, re.MULTILINE)
    assert 8 <= len(shown) <= 15
    unset = [each for each in shown if "=" not in each and each not in ("+experiment", "data.fields")]
    assert compose_config([each for each in shown if "=" in each] + [f"{key}=null" for key in unset]) == default
    assert compose_config(shlex.split(COMMANDS[name].example)) != default
