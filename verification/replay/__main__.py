"""Runs one random handler for each seed from the first, and exits with 1 if a rule was broken."""

import sys
import time
from collections import Counter, defaultdict

import click

from verification.simulation.store import Database

from .programs import FEATURES, generate
from .shrinking import shrink
from .trial import judge
from .witness import RULES

LINES_OF_A_FAILURE = 120


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--programs", type=click.IntRange(1), default=10_000, help="How many to run.")
@click.option("--seed", type=click.IntRange(0), default=1, help="The seed of the first program.")
@click.option("--without", type=click.Choice(FEATURES), multiple=True, help="Leave this out.")
@click.option("--keep-going", is_flag=True, help="List the seeds that break each rule.")
@click.option("--shrink/--no-shrink", "shrinks", default=True, help="Cut a failing program down.")
@click.option("--history", "tells", is_flag=True, help="Print each program, and what happens.")
def main(programs, seed, without, keep_going, shrinks, tells):
    counts, broken, began = Counter(), defaultdict(list), time.process_time()
    seeds = range(seed, seed + programs)
    with Database() as database:
        for each in seeds:
            program = generate(each, without)
            verdict = judge(program, each, database)
            counts += verdict.counts
            if tells:
                click.echo("\n".join([program.source(), *verdict.history]))
            if verdict.violation and keep_going:
                broken[verdict.violation[0]].append(each)
                click.echo("\n".join([program.source(), *verdict.history]))
            elif verdict.violation:
                if shrinks and not program.is_real:
                    program, verdict = shrink(program, each, verdict, database)
                _fail(each, without, program, verdict)

    for name, number in sorted(counts.items()):
        click.echo(f"{number:>11,} {name}")
    click.echo(f"{time.process_time() - began:.1f} s of CPU.", err=True)
    for rule, found in broken.items():
        click.echo(f"{len(found):,} broke the rule that {RULES[rule]}, such as {found[:12]}")
    if broken:
        sys.exit(1)
    click.echo(f"No violation in seeds {seeds[0]} to {seeds[-1]}.")


def _fail(seed, without, program, verdict):
    rule, detail = verdict.violation
    click.echo("\n".join([program.source(), *verdict.history[-LINES_OF_A_FAILURE:]]))
    flags = "".join(f" --without {each}" for each in without)
    sys.exit(
        f"Seed {seed} broke the rule that {RULES[rule]}: {detail}\n"
        f'To run it again: make replay ARGS="--seed {seed} --programs 1{flags}"'
    )


if __name__ == "__main__":
    main()
