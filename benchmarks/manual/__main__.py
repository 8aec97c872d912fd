"""`python -m benchmarks.manual`: measures the manual's figures, and writes them into its pages."""

import argparse
import datetime
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.manual import pages, parts
from benchmarks.manual.parts import PARTS
from benchmarks.manual.stored import PATH, Machine, Stored
from pallas_conv._src.spec import device
from pallas_conv._src.util import host


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.manual", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    measuring = actions.add_parser("measure", help="measure what the file lacks, on a Hopper GPU")
    writing = actions.add_parser("write", help="write the file's figures into the pages")
    for action in (measuring, writing):
        action.add_argument("--file", type=Path, default=PATH, help=f"default: {PATH.name}")
    add = measuring.add_argument
    add("parts", nargs="*", metavar="part", help=f"by default all of: {', '.join(PARTS)}")
    add("--tuners", type=int, default=1, help="programs that XLA may autotune at once")
    add("--restart", action="store_true", help="forget what the file has of these parts")
    add("--retry", action="store_true", help="measure the entries that failed again")
    args = parser.parse_args(argv)
    if args.action == "measure":
        if unknown := [part for part in args.parts if part not in PARTS]:
            parser.error(f"no part is named {unknown[0]}; there are {', '.join(PARTS)}")
        if args.tuners < 1:
            parser.error("--tuners must be at least 1")
        args.parts = list(dict.fromkeys(args.parts or PARTS))
    elif not args.file.exists():
        parser.error(f"{args.file} does not exist; `measure` makes it")
    return args


def attached_machine() -> Machine:
    if jax.default_backend() != "gpu" or not device.current().hopper:
        sys.exit("this needs a Hopper GPU")
    return Machine(jax.devices()[0].device_kind, jax.__version__, host.cores())


def resumed(args: argparse.Namespace, machine: Machine) -> Stored:
    """Returns what the file has that is to be kept, which must be from the same machine."""
    empty = Stored(machine, datetime.date.today().isoformat())
    stored = Stored.load(args.file) if args.file.exists() else empty
    if args.restart:
        for part in args.parts:
            stored.drop(part)
    if not stored.parts:
        return empty
    if stored.machine != machine:
        sys.exit(
            f"{args.file} is from {stored.machine}, but this is {machine}. "
            "Name another --file, or --restart all parts."
        )
    return stored


def measure(args: argparse.Namespace) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared
    stored, start = resumed(args, attached_machine()), time.perf_counter()
    for part in args.parts:
        entries = stored.entries(part)
        done = {name for name in entries if not (args.retry and entries[name]["failure"])}
        if not (names := [name for name in PARTS[part].names if name not in done]):
            continue
        for name, entry in parts.measure(part, names, args.tuners):
            stored.add(part, name, entry, args.tuners)
            stored.save(args.file)
            outcome = f"FAILED, {entry['failure'].splitlines()[0]}" if entry["failure"] else "done"
            print(f"[{time.perf_counter() - start:.0f} s] {part}, {name}: {outcome}", flush=True)

    measured = [entry for part in args.parts for entry in stored.entries(part).values()]
    failures = sum(bool(entry["failure"]) for entry in measured)
    print(f"{args.file} has {len(measured)} entries of these parts, of which {failures} failed")
    return int(failures > 0)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.action == "measure":
        return measure(args)
    pages.write(Stored.load(args.file))
    return 0


if __name__ == "__main__":
    sys.exit(main())
