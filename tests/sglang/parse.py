"""Usage: python parse.py FILE. Prints what SGLang's own parser knows, and what it makes of each command in FILE."""

import argparse
import json
import sys
from pathlib import Path

from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)


def settings(words):
    """None for a command that SGLang refuses."""
    if "--config" in words:
        words = ConfigArgumentMerger(parser).merge_config_with_args(words)
    try:
        parsed = vars(parser.parse_args(words))
    except SystemExit:
        return None
    return {name: str(value) for name, value in parsed.items() if name != "config"}


actions = [{"names": action.option_strings, "nargs": action.nargs} for action in parser._actions]
commands = json.loads(Path(sys.argv[1]).read_text())
print(json.dumps({"actions": actions, "settings": [settings(words) for words in commands]}))
