"""Durable calls: what a handler records, and how a replay is answered. It knows no store."""
