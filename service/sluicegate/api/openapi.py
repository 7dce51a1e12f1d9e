"""The OpenAPI document, made from the table of operations. `schemas.py` describes the bodies."""

import inspect
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from sluicegate.api import problems
from sluicegate.api.operations import (
    ASK,
    JSON,
    OPERATIONS,
    OVERVIEW_FORM,
    REQUIRED,
    SIGNAL,
    Body,
    Operation,
    ref,
)
from sluicegate.api.schemas import Json, describe_bodies, escaped, rule_schema, signal_schema
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.options import Option
from sluicegate.models.tasks import Task

_NOT_SIGNED_IN = {401: "The token or grant is missing, wrong or expired, or nobody is signed in."}
_FORBIDDEN = {
    403: "The caller lacks the permission in `x-permission`, or asks for more than its scope, or is"
    " another site's page, or is not on the machine of a service with no token and no `authorize`."
}
_LOCATION = {"Location": {"required": True, "schema": {"type": "string"}}}
_RETRY_AFTER = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}
_ANSWER_SCHEMAS: dict[type, Json] = {Task: ref("TaskWithResult"), dict: {"type": "object"}}


def make_document(catalog: Catalog, has_token: bool, has_authorize: bool) -> Json:
    paths: dict[str, Json] = {}
    for each in OPERATIONS:
        paths.setdefault(each.template, {})[each.method.lower()] = _operation(each)
    [kind] = paths[OVERVIEW_FORM.template]["get"]["parameters"]
    kind["schema"]["enum"] = [*catalog.handlers]
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": "Sluicegate", "version": version("sluicegate")},
        "paths": paths
        | _declared_paths(catalog, SIGNAL, paths)
        | _declared_paths(catalog, ASK, paths),
        "components": {"schemas": describe_bodies(catalog)},
    }
    if has_token or has_authorize:
        # The empty requirement stands for whatever else `authorize` takes, such as a cookie.
        document["security"] = [{"token": []}, {}] if has_authorize else [{"token": []}]
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return document


def _operation(operation: Operation[Any]) -> Json:
    described: Json = {"operationId": operation.name, "summary": operation.summary}
    if parameters := [
        _parameter(name, "query" if name in operation.query else "path", option)
        for name, option in operation.parameters.items()
    ] + [_parameter(name, "header", option) for name, option in operation.headers.items()]:
        described["parameters"] = parameters
    if (body := operation.body) is not None:
        schema = ref(body.name) if isinstance(body, Body) else body
        described["requestBody"] = _body(schema, not operation.body_is_optional)
    refusals = _refusals(operation)
    if operation.needs == "nothing":
        described["security"] = []
    else:
        refusals |= _NOT_SIGNED_IN | _FORBIDDEN  # A grant can meet either, whatever is set.
        if operation.needs != "any":
            described["x-permission"] = operation.needs
    responses = {status: _answer(operation, status) for status in operation.statuses}
    responses |= {status: _problem(status, meaning) for status, meaning in refusals.items()}
    return described | {"responses": {str(each): responses[each] for each in sorted(responses)}}


def _parameter(name: str, place: str, option: Option) -> Json:
    schema = rule_schema(option)
    parameter: Json = {"name": name, "in": place, "description": option.help, "schema": schema}
    if option.default is REQUIRED:
        parameter["required"] = True
    elif option.default is not None:
        schema["default"] = option.default
    return parameter


def _body(schema: Json, is_required: bool = True) -> Json:
    return {"required": is_required, "content": {JSON: {"schema": schema}}}


def _answer(operation: Operation[Any], status: int) -> Json:
    answer: Json = {"description": operation.statuses[status]}
    if operation.media_type == JSON:
        schema = _ANSWER_SCHEMAS.get(operation.response) or ref(operation.response.__name__)
        answer["content"] = {JSON: {"schema": schema}}
    elif status != 204:
        answer["content"] = {operation.media_type: {}}
    return answer | ({"headers": _LOCATION} if operation.sets_location else {})


def _refusals(operation: Operation[Any]) -> dict[int, str]:
    """For each status of failure, the types of problem that have it, and what each means."""
    meanings: dict[int, list[str]] = {}
    for error in operation.errors:
        problem = problems.PROBLEM_TYPES[error]
        meaning = f"`{problem.name}`: {inspect.getdoc(error) or problem.title}"
        meanings.setdefault(problem.status, []).append(meaning)
    return {status: "\n\n".join(each) for status, each in meanings.items()}


def _problem(status: int, description: str) -> Json:
    return {
        "description": description,
        "content": {problems.MEDIA_TYPE: {"schema": ref("Problem")}},
    } | ({"headers": _RETRY_AFTER} if status in (429, 503) else {})


def _declared_paths(catalog: Catalog, sending: Operation[Any], described: Json) -> Json:
    """A copy of the general operation for each declared signal, with the type of its value."""
    kinds_by_name: dict[str, list[str]] = {}
    for handler in catalog.handlers.values():
        for name in handler.signals or ():
            kinds_by_name.setdefault(name, []).append(handler.kind)
    general, paths = described[sending.template]["post"], {}
    what = "signal" if sending is SIGNAL else "request"
    for name, kinds in kinds_by_name.items():
        values = [ref(signal_schema(kind, name)) for kind in kinds]
        operation = general | {
            "operationId": f"{sending.name}_{escaped(name)}",
            "summary": f"Send the {what} `{name}` to a task of: {', '.join(kinds)}.",
            "parameters": [each for each in general["parameters"] if each["name"] != "name"],
            "requestBody": _body({"anyOf": values} if values[1:] else values[0]),
        }
        paths[sending.template.replace("{name}", quote(name, safe=""))] = {"post": operation}
    return paths
