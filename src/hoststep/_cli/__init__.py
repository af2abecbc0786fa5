"""The `hoststep` command."""

import argparse
import signal
from collections.abc import Sequence

import hoststep
from hoststep._cli import bench, demo, report

_COMMANDS = {"demo": demo, "report": report, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hoststep", description="Fast PyTorch optimizers.")
    parser.add_argument("--version", action="version", version=f"hoststep {hoststep.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
