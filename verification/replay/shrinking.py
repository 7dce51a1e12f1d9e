"""Cuts a failing program down, for as long as it breaks the same rule."""

from dataclasses import replace

from .programs import CONCURRENT
from .trial import judge

SCHEDULES = 6  # A smaller program meets other faults, so each is tried under several seeds.
MOST_TRIALS = 600


def shrink(program, seed, verdict, database):
    """Returns the smallest program that was found, and its verdict."""
    rule, smaller = verdict.violation[0], _smaller(program.body)
    for _ in range(MOST_TRIALS // SCHEDULES):
        if (body := next(smaller, None)) is None:
            break
        candidate = replace(program, body=body)
        for schedule in range(seed, seed + SCHEDULES):
            found = judge(candidate, schedule, database)
            if found.violation and found.violation[0] == rule:
                program, seed, verdict, smaller = candidate, schedule, found, _smaller(body)
                break
    return program, verdict


def _smaller(body):
    """No body is left empty, since branches that never wait end in the order that they start."""
    for index, statement in enumerate(body):
        if len(body) > 1:
            yield body[:index] + body[index + 1 :]
        for inner in statement.bodies:
            yield body[:index] + inner + body[index + 1 :]
    for index, statement in enumerate(body):
        for bodies in _smaller_bodies(statement):
            yield (*body[:index], replace(statement, bodies=bodies), *body[index + 1 :])


def _smaller_bodies(statement):
    bodies = statement.bodies
    for index, inner in enumerate(bodies):
        if statement.kind in CONCURRENT and len(bodies) > 2:
            yield bodies[:index] + bodies[index + 1 :]
        for smaller in _smaller(inner):
            yield (*bodies[:index], smaller, *bodies[index + 1 :])
