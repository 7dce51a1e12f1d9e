"""Describes, as JSON values, all that the imported release offers to a program or a shell."""

import dataclasses
import importlib
import inspect
import typing

import click

from sluicegate import Service
from sluicegate.cli import main

MODULES = ["sluicegate", "sluicegate.client", "sluicegate.testing", "kchannel"]


def describe():
    things = dict(_public_things())
    ours = {
        name: thing
        for name, thing in things.items()
        if str(getattr(thing, "__module__", "")).startswith(("sluicegate", "kchannel"))
        and not inspect.isabstract(thing)  # No program can call it.
    }
    return {
        "names": sorted(things),
        "bases": {
            name: [base.__name__ for base in thing.__mro__]
            for name, thing in things.items()
            if inspect.isclass(thing) and issubclass(thing, BaseException)
        },
        "calls": {name: call for name, thing in ours.items() if (call := describe_call(thing))},
        "commands": {name: _command(main.get_command(None, name)) for name in main.commands},
    }


def _public_things():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, thing
            if inspect.isclass(thing):
                yield from ((f"{path}.{each}", value) for each, value in _members(thing))
    yield from ((f"Service().{name}", None) for name in dir(Service()) if name[0] != "_")


def _members(owner):
    special = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__len__")
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    for name in {*dir(owner), *(each.name for each in fields)}:
        if name[0] != "_" or name in special:
            yield name, getattr(owner, name, None)


def describe_call(thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    parameters = signature.parameters.values()
    return {
        "is_async": inspect.iscoroutinefunction(thing),
        "parameters": [
            [each.name, int(each.kind), None if each.default is each.empty else _text(each.default)]
            for each in parameters
        ],
        "gathered": next(
            (_gathered(thing, each) for each in parameters if each.kind == each.VAR_KEYWORD), None
        ),
    }


def _gathered(function, parameter):
    """The names that a `**options: Unpack[...]` takes, or None if it takes any."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = eval(annotation, vars(inspect.getmodule(function)))
    if typing.get_origin(annotation) is typing.Unpack:
        return list(typing.get_args(annotation)[0].__annotations__)
    return None


def _text(default):
    return repr(default).partition(" at 0x")[0].replace("Sentinel.UNSET", "None")


def _command(command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    return {
        "arguments": [{"required": each.required, "nargs": each.nargs} for each in arguments],
        "flags": {
            flag: [each.is_flag, each.multiple, each.required, each.envvar, _text(each.default)]
            for each in command.params
            if each not in arguments
            for flag in each.opts + each.secondary_opts
        },
    }
