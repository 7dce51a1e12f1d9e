"""OpenTelemetry traces that follow a task from its submit to its handler, and down its tree."""

import json
import multiprocessing
import threading
from asyncio import CancelledError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sluicegate.context import Context
from sluicegate.errors import Restarting, Suspended
from sluicegate.hooks import Hooks
from sluicegate.models.submits import TaskRequest

try:
    from opentelemetry import trace
    from opentelemetry.context import Context as Parent
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ModuleNotFoundError as error:
    raise ImportError("Tracing needs OpenTelemetry: install Sluicegate's [otel] extra") from error

__all__ = ["Tracing"]

_MAX_META = 4096
_FLUSH_PATIENCE = 1.0

_propagator = TraceContextTextMapPropagator()


class Tracing(Hooks):
    """Makes a `send KIND` span for each submit, and a `process KIND` span for each run.

    The first lasts until the task is stored or refused. It is the parent of the second, which also
    links to it. The task's `meta` carries the W3C trace context between them.

    With `connection=`, a `send` span ends once the task is written in the caller's transaction.
    `messaging.sluicegate.attempt` numbers the attempts. A wait, a cancel or a shutdown is no error,
    and sets `messaging.sluicegate.stop_reason`. Undos, and the children of a process handler, hang
    under their parent's `send` span. A worker process waits up to a second after each run for its
    spans to be exported.
    """

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        """With no provider it uses the global one, which may be set later."""
        self._provider = tracer_provider
        self._tracer = trace.get_tracer("sluicegate", tracer_provider=tracer_provider)
        self._flushing: threading.Thread | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._provider,)  # A worker process gets a tracer of its own.

    @contextmanager
    def submitting(self, request: TaskRequest) -> Iterator[Mapping[str, str]]:
        meta = dict(request.meta or {})
        carried, current = _carried_by(meta), trace.get_current_span()
        # The current span is the parent, unless the request's meta names another trace.
        is_nearer = carried.trace_id in (trace.INVALID_TRACE_ID, _trace_id(current))
        span = self._tracer.start_span(
            f"send {request.kind}",
            None if is_nearer else _under(carried),
            trace.SpanKind.PRODUCER,
            _attributes("send", str(request.kind), str(request.id)),
        )
        entries: dict[str, str] = {}
        _propagator.inject(entries, trace.set_span_in_context(span))
        text = json.dumps(meta | entries, ensure_ascii=False, separators=(",", ":"))
        try:
            yield entries if len(text.encode()) <= _MAX_META else {}  # Else the submit fails.
        except BaseException as error:
            _record(span, error, _name_of(error))
            raise
        finally:
            span.end()

    @contextmanager
    def running(self, ctx: Context) -> Iterator[None]:
        sent = _carried_by(ctx.meta)
        span = self._tracer.start_span(
            f"process {ctx.kind}",
            _under(sent),
            trace.SpanKind.CONSUMER,
            _attributes("process", ctx.kind, ctx.id)
            | {"messaging.sluicegate.attempt": ctx.attempt},
            [trace.Link(sent)] if sent.is_valid else [],
        )
        try:
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield
        except Restarting:
            raise
        except BaseException as error:
            # A wait, a cancel or a shutdown stops a handler, but is no error of its own.
            if ctx.stop_reason == "timeout":
                _record(span, error, "Timeout")
            elif not (ctx.stop_reason and isinstance(error, CancelledError | Suspended)):
                _record(span, error, _name_of(error))
            raise
        finally:
            if ctx.stop_reason:
                span.set_attribute("messaging.sluicegate.stop_reason", ctx.stop_reason)
            span.end()
            if multiprocessing.current_process().name == "sluicegate-worker":
                self._flush()

    def _flush(self) -> None:
        """A worker process ends by a kill, so its spans cannot wait for a batch to fill.

        The SDK may ignore its timeout, and a collector that is down must not hold up tasks.
        """
        flush = getattr(self._provider or trace.get_tracer_provider(), "force_flush", None)
        if flush and not (self._flushing and self._flushing.is_alive()):
            self._flushing = threading.Thread(target=flush, name="sluicegate-spans", daemon=True)
            self._flushing.start()
            self._flushing.join(_FLUSH_PATIENCE)


def _attributes(operation: str, kind: str, id: str) -> dict[str, str | int]:
    return {
        "messaging.system": "sluicegate",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": kind,
        "messaging.message.id": id,
    }


def _name_of(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")


def _record(span: trace.Span, error: BaseException, name: str) -> None:
    span.record_exception(error)
    span.set_attribute("error.type", name)
    span.set_status(trace.StatusCode.ERROR, name)


def _carried_by(meta: Mapping[str, str]) -> trace.SpanContext:
    return trace.get_current_span(_propagator.extract(meta, Parent())).get_span_context()


def _under(span: trace.SpanContext) -> Parent:
    return trace.set_span_in_context(trace.NonRecordingSpan(span), Parent())


def _trace_id(span: trace.Span) -> int:
    return span.get_span_context().trace_id
