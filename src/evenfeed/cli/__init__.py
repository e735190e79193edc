"""The `evenfeed` command."""

import argparse
from collections.abc import Sequence

from evenfeed.cli import audit, plan
from evenfeed.errors import ConfigError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="evenfeed")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    audit.add_to(commands)
    plan.add_to(commands)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except ConfigError as error:
        parser.exit(2, f"evenfeed: {error}\n")
    except KeyboardInterrupt:
        return 130
