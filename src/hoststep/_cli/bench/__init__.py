"""Race every installed peer, and a loop that only moves the same bytes."""

import argparse
import fnmatch
import json

from hoststep._cli import machine, terminal
from hoststep._cli.bench import race, tables
from hoststep._cli.bench.cases import CASES


def _matching(pattern: str) -> list[str]:
    names = fnmatch.filter(CASES, "*" if pattern == "all" else pattern)
    if not names:
        raise argparse.ArgumentTypeError(f"{pattern!r} is none of all, {', '.join(CASES)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "cases (+ runs only when named):\n" + "\n".join(
        f"  {' ' if case.by_default else '+'} {name:21}{case.title}" for name, case in CASES.items()
    )
    add = parser.add_argument
    add("cases", nargs="*", type=_matching, metavar="CASE", help="a name, a pattern, or all")
    add("--rounds", type=terminal.positive, default=11, metavar="N", help="default: 11")
    add("--shrink", type=terminal.positive, default=1, metavar="N", help="divide sizes by N")
    add("--compile", action="store_true", help="add torch.compile to the plain fp32 cases")
    add("--json", action="store_true", help="print JSON, and the tables on stderr")


def run(arguments: argparse.Namespace) -> int:
    names = dict.fromkeys(name for matches in arguments.cases for name in matches)
    cases = [CASES[name] for name in names] or [case for case in CASES.values() if case.by_default]
    console, host = terminal.console(stderr=arguments.json), machine.summary()
    machine.share_threads_with_torch(host)
    console.print(machine.headline(host), machine.software(host["versions"]), sep="\n")
    results, absent = [], {}
    for case in cases:
        entered = case.with_compiled_peer() if arguments.compile else case
        try:
            with terminal.chatter_to_stderr():
                results.append(race.race(entered.shrunk(arguments.shrink), arguments.rounds))
        except ImportError as error:  # Our side of the race may be another package's class.
            absent[case.name] = terminal.describe(error)
            console.print(f"\n{case.name} did not run: {absent[case.name]}", style="yellow")
            continue
        tables.print_race(console, results[-1])
    tables.print_summary(console, results)
    if arguments.json:
        document = {"machine": host, "shrink": arguments.shrink, "cases": results, "absent": absent}
        print(json.dumps(document, indent=1))
    return 0
