"""Measure Sluicegate beside its peers, and write tables, JSON and a chart."""

import argparse
import json
import shutil
import sys
import time
import traceback
from pathlib import Path

from tests.support.postgres import find_binaries

from . import commit, report, setting
from .bench import FULL, QUICK, Bench
from .contenders import PEERS
from .sections import ON_REQUEST, SECTIONS
from .stores import POSTGRES, SQLITE

ENGINES = {"sqlite": SQLITE, "postgres": POSTGRES}
KNOWN = SECTIONS | ON_REQUEST


def read_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.service", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"{' '.join(KNOWN)}; by default, all but {' and '.join(ON_REQUEST)}",
    )
    parser.add_argument("--quick", action="store_true", help="one short round, on small stores")
    parser.add_argument("--ours", action="store_true", help="only Sluicegate and the bare route")
    parser.add_argument("--store", choices=ENGINES, help="only this one")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=int, help="the length of one sample")
    parser.add_argument("--stored", type=int, help="the small store; the large has ten times more")
    parser.add_argument("--aged", type=int, help="the tasks that run behind an open snapshot")
    parser.add_argument("--turns", type=int, help="the length of the long conversation")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    options = parser.parse_intermixed_args()

    options.engines = [ENGINES[options.store]] if options.store else list(ENGINES.values())
    sizes = "rounds", "seconds", "stored", "aged", "turns"
    given = {name: n for name in sizes if (n := getattr(options, name)) is not None}
    options.size = (QUICK if options.quick else FULL)._replace(**given)
    if unknown := [name for name in options.sections if name not in KNOWN]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(KNOWN)}")
    if min(options.size) < 1:
        parser.error("--rounds, --seconds, --stored, --aged and --turns must be 1 or more")
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    if POSTGRES in options.engines and not find_binaries():
        parser.error("PostgreSQL's initdb is not installed; install it, or pass --store sqlite")
    if setting.file_system() in ("tmpfs", "ramfs"):
        parser.error("temporary files are in memory, where a commit is free: set TMPDIR to a disk")
    return options


def measure(bench, sections):
    """Returns how long each section took, and why any failed. One that fails leaves no figures."""
    durations, failures = {}, {}
    for bench.section, section in sections.items():
        began, earlier = time.monotonic(), bench.results.samples.copy()
        try:
            section.run(bench)
        except Exception as error:
            traceback.print_exc()
            failures[bench.section] = repr(error)[:300]
            bench.results.samples = earlier
        durations[bench.section] = f"{time.monotonic() - began:.0f} s"
    return durations, failures


def main():
    options = read_options()
    sections = {name: KNOWN[name] for name in options.sections or SECTIONS}
    described = setting.describe(options.size, options.engines)
    with Bench(options.size, options.engines, with_peers=not options.ours) as bench:
        durations, failures = measure(bench, {"commit": commit, **sections})

    results = bench.results
    targets = [target for each in sections.values() for target in each.targets(options.size)]
    notes = {
        "FAILED": failures,
        "Setting": described,
        "Peers": {peer.name: peer.settings for peer in bench.chosen(PEERS)},
        "Time taken": durations,
    }
    text = report.markdown(results, targets, notes)
    data = {
        **notes,
        "Targets": {each.title: results.values(each) for each in targets},
        "Measurements": {f"{m.title} ({m.unit})": each for m, each in results.samples.items()},
    }
    # A trial never replaces the results of a whole run.
    is_whole = options.size == FULL and not (options.sections or options.ours or options.store)
    options.output.mkdir(parents=True, exist_ok=True)
    stem = options.output / ("service" if is_whole else "service-partial")
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(data, indent=1))
    report.chart(results, stem.with_suffix(".png"))
    print(f"\n{text}\nWritten to {stem}.*")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
