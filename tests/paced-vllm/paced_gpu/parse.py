"""Usage: python -m paced_gpu.parse FILE. Prints what vLLM's own parser knows, and what it makes of each command in FILE."""

import argparse
import json
import sys
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser


def settings(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, str] | None:
    """None for a command that vLLM refuses."""
    try:
        parsed = vars(parser.parse_args(["serve", *words]))
    except SystemExit:
        return None
    parsed["model"] = parsed.pop("model_tag") or parsed["model"]
    return {name: repr(value) for name, value in parsed.items()}


def main() -> None:
    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    actions = [
        {"names": action.option_strings, "action": type(action).__name__, "nargs": action.nargs}
        for action in serve._actions
        if action.option_strings
    ]
    commands = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({"actions": actions, "settings": [settings(parser, words) for words in commands]}))


if __name__ == "__main__":
    main()
