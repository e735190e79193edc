"""The `evenfeed` command."""

import argparse
from collections.abc import Sequence
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.tools import plan
from evenfeed.tools.auditing.audit import audit


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="evenfeed")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_audit_command(commands)
    plan.add_command(commands)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except ConfigError as error:
        parser.exit(2, f"evenfeed: {error}\n")
    except KeyboardInterrupt:
        return 130


def _add_audit_command(commands: Any) -> None:
    parser = commands.add_parser(
        "audit",
        help="find out whether a loader loses data",
        description="Starts real ranks on this machine and calls FUNCTION(dataset) in each, with a "
        "dataset whose sample i is i. FUNCTION returns the loader that the rank would train on.",
        epilog="Exits with 0 if the loader is clean, 1 on a fault, and 2 on wrong use.",
    )
    parser.add_argument("function", metavar="FILE.py:FUNCTION")
    parser.add_argument("--ranks", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=120, help="seconds; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_run_audit)


def _run_audit(args: argparse.Namespace) -> int:
    report = audit(args.function, ranks=args.ranks, samples=args.samples, timeout=args.timeout)
    print(report.to_json() if args.json else report)
    return 0 if report.ok else 1
