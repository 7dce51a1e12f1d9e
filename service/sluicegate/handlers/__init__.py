"""Declaring work: signatures, retry policies and the catalog of handlers."""
