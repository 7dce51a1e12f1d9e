"""How a node that the command line runs writes its log, and what it says as it starts."""

import logging
import sys
from datetime import UTC, datetime
from typing import Any

import click

log = logging.getLogger("sluicegate")


class TextLog:
    def start(self) -> None:
        """Does nothing if the user's module has set logging up."""
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    def announce(self, headline: str, details: dict[str, str]) -> None:
        width = max(map(len, details))
        lines = [f"  {name:{width}}  {value}" for name, value in details.items()]
        click.echo("\n".join([headline, *lines]))

    def failure(self, error: click.ClickException) -> Exception:
        return error


class JsonLog(TextLog):
    def start(self) -> None:
        """The user's levels and log files stay as they are."""
        super().start()
        logging.captureWarnings(True)
        for handler in logging.root.handlers:
            if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
                handler.setFormatter(_json_formatter())

    def announce(self, headline: str, details: dict[str, str]) -> None:
        log.info("%s", headline, extra=details)

    def failure(self, error: click.ClickException) -> Exception:
        self.start()
        log.critical("%s", error.message)
        return click.exceptions.Exit(error.exit_code)


LOGS = {"text": TextLog(), "json": JsonLog()}


def _json_formatter() -> logging.Formatter:
    from pythonjsonlogger.json import JsonFormatter

    class Formatter(JsonFormatter):
        def add_fields(
            self, fields: dict[str, Any], record: logging.LogRecord, extra: dict[str, Any]
        ) -> None:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            own = {"time": time, "level": record.levelname, "logger": record.name}
            fields.update(own)  # Set twice: they come first, and no `extra` replaces them.
            super().add_fields(fields, record, extra)
            fields.update(own)

    return Formatter()
