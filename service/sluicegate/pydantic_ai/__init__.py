"""Durable Pydantic AI agents: inside a task, each model call and each tool call is a step."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ImportError("Durability needs Pydantic AI: install Sluicegate's [pydantic-ai] extra")

from sluicegate.pydantic_ai.durability import Durability
from sluicegate.pydantic_ai.waits import Approval, Approvals

__all__ = ["Approval", "Approvals", "Durability"]
