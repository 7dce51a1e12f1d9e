"""The shop's own database. It knows nothing of tasks or agents."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

ORDERS = {
    "acme": {1: "an anvil, $120", 2: "rocket skates, $75"},
    "globex": {1: "a hammock, $60", 3: "a desk lamp, $25"},
}


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS refunds (tenant, number, key, PRIMARY KEY (tenant, number))"
        )
        yield db


def orders(tenant: str) -> str:
    with transaction() as db:
        refunded = {
            n for (n,) in db.execute("SELECT number FROM refunds WHERE tenant = ?", [tenant])
        }
    return "\n".join(
        f"Order {number}: {item}{', refunded' if number in refunded else ''}."
        for number, item in ORDERS[tenant].items()
    )


def refund(tenant: str, number: int, key: str) -> str:
    """A repeat with the same `key` writes nothing, and gives the same answer."""
    if number not in ORDERS[tenant]:
        return f"You have no order {number}."
    with transaction() as db:
        db.execute(
            "INSERT INTO refunds VALUES (?, ?, ?) ON CONFLICT DO NOTHING", [tenant, number, key]
        )
        query = "SELECT key FROM refunds WHERE tenant = ? AND number = ?"
        (first,) = db.execute(query, [tenant, number]).fetchone()
    return (
        f"Order {number} is refunded." if first == key else f"Order {number} was already refunded."
    )
