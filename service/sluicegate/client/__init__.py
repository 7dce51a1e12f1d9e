"""Clients for a service's HTTP API, with the values, errors and meanings of `Service`."""

from sluicegate.client._clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
