"""Prints the results of races."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from hoststep._cli import terminal


def print_race(console: Console, result: dict[str, Any]) -> None:
    console.print(f"\n{result['name']}: {result['title']}", style="bold")
    console.print(
        f"{result['elements']:,} elements. Each moves {result['bytes'] / result['elements']:.1f} "
        f"bytes a step, and takes {result['held_bytes_a_weight']:.2f} with its state. "
        f"First step: {result['contenders'][0]['first_step_seconds']:.2f} s."
    )
    table = terminal.table([""], ["ms", "GB/s", "time / ours", "quartiles", "rounds"])
    for row in result["contenders"]:
        table.add_row(
            row["name"] + (" (for scale)" if row["role"] == "reference" else ""),
            f"{row['seconds'] * 1e3:.3f}",
            f"{row['gb_per_s']:.1f}",
            f"{row['ratio']:.2f}",
            "{:.2f}-{:.2f}".format(*row["ratio_quartiles"]),
            str(row["rounds"]),
        )
    console.print(table)
    for name, reason in result["absent"].items():
        console.print(f" {name} did not run: {reason}", style="yellow")


def print_summary(console: Console, results: Sequence[dict[str, Any]]) -> None:
    table = terminal.table(["case", "fastest peer"], ["speed-up", "of the limit"])
    for result in results:
        table.add_row(
            result["name"],
            result["fastest_peer"] or "none",
            f"{result['speed_up']:.2f}x" if result["speed_up"] else "",
            f"{result['share_of_limit']:.0%}" if result["share_of_limit"] else "",
        )
    console.print()
    console.print(table)
