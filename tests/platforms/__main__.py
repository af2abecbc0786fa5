"""Runs hoststep on other platforms, and compares their results with this Python's."""

import argparse
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.platforms.machines import Arm, Failure, Linux, Newest, NewestOnWindows, Windows, stop_all

PLATFORMS = {platform.name: platform for platform in (Windows, NewestOnWindows, Arm, Newest)}


def digest(platform):
    output = platform.python("-m", "tests.platforms.digest")
    for line in output.splitlines():
        if line.startswith("DIGEST "):
            return json.loads(line.removeprefix("DIGEST "))
    raise Failure(f"no digest was printed:\n{output}")


def check(platform, reference):
    """Prints the outcome, and gives whether it passed."""
    start = time.monotonic()
    try:
        platform.set_up()
        found, wanted = digest(platform), reference.result()["digests"]
        if differing := [name for name in wanted if found["digests"][name] != wanted[name]]:
            raise Failure(f"{found['what']} gives other bits for: {'; '.join(differing)}")
        outcome = f"{found['what']}: the same bits in {len(wanted)} cases"
        if platform.tests:
            output = platform.python("-m", "pytest", "-q", "-pno:cacheprovider", *platform.tests)
            outcome += f"; {output.splitlines()[-1]}"
    except Failure as failure:
        print(f"{platform.name} FAILED: {failure}", flush=True)
        return False
    print(f"{platform.name} passed in {time.monotonic() - start:.0f} s. {outcome}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="make platforms", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PLATFORMS)}; by default, all")
    names = dict.fromkeys(parser.parse_args().names or PLATFORMS)
    if unknown := names.keys() - PLATFORMS:
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(PLATFORMS)}")
    platforms = [PLATFORMS[name]() for name in names]
    if missing := {tool for p in platforms for tool in p.needs if not shutil.which(tool)}:
        sys.exit(
            f"Not found: {', '.join(sorted(missing))}. Install micromamba, which fetches Python "
            "for Windows and ARM, and the packages in requirements/debian.txt."
        )
    with ThreadPoolExecutor(1 + len(platforms)) as pool:
        reference = pool.submit(digest, Linux())
        checks = [pool.submit(check, platform, reference) for platform in platforms]
        try:
            outcomes = [each.result() for each in checks]
        finally:
            stop_all()
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
