"""The service that a node of an earlier release serves, before an upgrade."""

from verification.campaign import handlers

service = handlers.create_service()


def prepare():
    """It has no settings that vary, and takes no planted bug."""
