"""A module for each kind of measurement. Each has `run(bench)` and `targets(size)`."""

from . import (
    accept,
    backfill,
    blocking,
    bulk,
    claim,
    dashboards,
    drain,
    due,
    filters,
    groups,
    idle,
    keepup,
    latency,
    limits,
    memory,
    nodes,
    overload,
    producers,
    rollups,
    scale,
    schedules,
    shapes,
    soak,
    trees,
    tuning,
    upgrade,
)

SECTIONS = {
    section.__name__.rpartition(".")[2]: section
    for section in (
        accept,
        keepup,
        drain,
        shapes,
        nodes,
        groups,
        producers,
        blocking,
        trees,
        latency,
        due,
        scale,
        rollups,
        dashboards,
        memory,
        claim,
        filters,
        bulk,
        limits,
        overload,
        idle,
        schedules,
    )
}
ON_REQUEST = {"backfill": backfill, "tuning": tuning, "soak": soak, "upgrade": upgrade}
