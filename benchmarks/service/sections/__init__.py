"""A module for each kind of measurement. Each has `run(bench)` and `targets(size)`."""

from . import (
    accept,
    claim,
    drain,
    due,
    idle,
    keepup,
    latency,
    memory,
    overload,
    producers,
    scale,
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
        producers,
        trees,
        latency,
        due,
        scale,
        memory,
        claim,
        overload,
        idle,
    )
}
ON_REQUEST = {"tuning": tuning, "soak": soak, "upgrade": upgrade}
