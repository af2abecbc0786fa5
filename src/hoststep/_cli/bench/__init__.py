"""Race every installed peer, and a loop that only moves the same bytes."""

import argparse
import fnmatch
import json
from collections.abc import Callable
from dataclasses import replace

import torch

from hoststep._cli import machine, terminal
from hoststep._cli.bench import race, tables
from hoststep._cli.bench.cases import CASES, Case
from hoststep._cli.bench.workload import CPU


def _matching(pattern: str) -> list[str]:
    names = fnmatch.filter(CASES, "*" if pattern == "all" else pattern)
    if not names:
        raise argparse.ArgumentTypeError(f"{pattern!r} is none of all, {', '.join(CASES)}")
    return names


def _is_present(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    return (device.index or 0) < getattr(module, "device_count", int)()


def _name_of(gpu: torch.device) -> str:
    return str(torch.get_device_module(gpu).get_device_name(gpu))


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is no device, as cuda:1 or xpu is") from None
    if not _is_present(device):
        raise argparse.ArgumentTypeError(f"torch finds no {text} device here")
    return CPU if device.type == "cpu" else device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "cases (+ runs only when named):\n" + "\n".join(
        f"  {' ' if case.by_default else '+'} {name:21}{case.title}" for name, case in CASES.items()
    )
    add = parser.add_argument
    add("cases", nargs="*", type=_matching, metavar="CASE", help="a name, a pattern, or all")
    add("--rounds", type=terminal.positive, default=11, metavar="N", help="default: 11")
    add("--shrink", type=terminal.positive, default=1, metavar="N", help="divide sizes by N")
    add("--device", type=_device, help="where to run every case; default: cuda for gpu-*, else cpu")
    add("--compile", action="store_true", help="add torch.compile to the plain fp32 cases")
    add("--json", action="store_true", help="print JSON, and the tables on stderr")


def _chosen(arguments: argparse.Namespace) -> list[Case]:
    names = dict.fromkeys(name for matches in arguments.cases for name in matches)
    cases = [CASES[name] for name in names] or [
        case for case in CASES.values() if case.by_default and _is_present(case.device)
    ]
    cases = [replace(case, device=arguments.device or case.device) for case in cases]
    cases = [case.with_compiled_peer() if arguments.compile else case for case in cases]
    return [case.shrunk(arguments.shrink) for case in cases]


def run(arguments: argparse.Namespace, adapt: Callable[[Case], Case] = lambda case: case) -> int:
    console, host = terminal.console(stderr=arguments.json), machine.summary()
    cases = [adapt(case) for case in _chosen(arguments)]
    host["gpus"] = sorted(
        {_name_of(case.device) for case in cases if case.device != CPU and _is_present(case.device)}
    )
    machine.share_threads_with_torch(host)
    console.print(
        machine.headline(host), *host["gpus"], machine.software(host["versions"]), sep="\n"
    )
    results, absent = [], {}
    for case in cases:
        if not _is_present(case.device):
            absent[case.name] = f"torch finds no {case.device} device here"
        else:
            try:
                with terminal.chatter_to_stderr():
                    results.append(race.race(case, arguments.rounds))
            except ImportError as error:  # Our side of the race may be another package's class.
                absent[case.name] = terminal.describe(error)
        if case.name in absent:
            console.print(f"\n{case.name} did not run: {absent[case.name]}", style="yellow")
        else:
            tables.print_race(console, results[-1])
    tables.print_summary(console, results)
    if arguments.json:
        document = {"machine": host, "shrink": arguments.shrink, "cases": results, "absent": absent}
        print(json.dumps(document, indent=1))
    return 0
