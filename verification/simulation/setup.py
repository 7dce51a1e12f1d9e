"""What a seed decides before its world begins. Worlds differ widely, so that rare paths are met."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Role:
    """A place for a process. When one ends, another takes its place."""

    fragility: float  # This is the chance of a crash at each commit.
    concurrency: int
    queues: tuple[str, ...] | None = None
    only_connects: bool = False


@dataclass(frozen=True)
class Setup:
    roles: list[Role]
    settings: dict
    calls_end: float  # The callers stop after so many seconds.
    seconds: int  # The faults stop after so many.
    pace: float  # Calls come at most this many seconds apart.
    deaths_are_seen: bool  # SQLite's file locks show them at once. Otherwise leases do.
    declares_a_schedule: bool
    checks_tables: bool  # That doubles the cost of a commit.
    linger: float
    replay: bool
    commit_time: float
    read_time: float
    unwound_at_once: int  # A small bound makes a small tree's cancel take many commits.
    has_quota: bool


def some_setup(random, is_gentle, has_quota):
    """A gentle world has few crashes and much work, so its tasks go further."""
    pick, scale = random.choice, 0.1 if is_gentle else 1
    # The first runs every queue and seldom crashes, so that long trees get somewhere.
    roles = [Role(scale * pick([0.03, 0.1, 0.3]), pick([1, 2, 4]))]
    for _ in range(pick([1, 2] if is_gentle else [1, 4, 5, 5])):
        queues = pick([None, None, None, ("default",), ("other",)])
        roles.append(Role(scale * pick([0.3, 0.6, 0.8]), pick([0, 1, 2, 4, 4]), queues))
    if random.random() < 0.2:
        roles.append(Role(scale * 0.2, 0, only_connects=True))
    settings = {
        "capacity": pick([3, 8, 100]),
        "waiting_capacity": pick([1, 100, 100]),
        "group_capacity": pick([None, None, 2]),
        "group_limit": pick([None, 1, 2]),
        "retention": pick([1, 1, 600]),
        "node_timeout": pick([2, 4, 4]),
        "grace": pick([0, 0.1]),
        "kill_after": 0.1,
        "processes": 1,
    }
    deaths_are_seen = random.random() < 0.75
    # Where a death leaves no sign, a lease must run out as soon as it does on PostgreSQL.
    settings["hang_timeout"] = pick([0, 6]) * deaths_are_seen
    return Setup(
        roles,
        settings,
        calls_end=pick([1, 1.5, 3]),
        seconds=pick([2, 3, 4]),
        pace=pick([0.04, 0.1] if is_gentle else [0.08, 0.2, 0.3]),
        deaths_are_seen=deaths_are_seen,
        declares_a_schedule=random.random() < 0.25,
        checks_tables=random.random() < 0.2,
        linger=pick([0, 0.05, 0.05, 0.3]),
        replay=random.random() < 0.1,
        commit_time=pick([0.0002, 0.003, 0.02]),
        read_time=pick([0.0001, 0.002, 0.01]),
        unwound_at_once=pick([1, 2, 500]),
        has_quota=has_quota,
    )
