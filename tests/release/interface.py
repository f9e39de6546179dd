"""The public names, arguments and flags, as plain values."""

import enum
import importlib
import inspect

import torch
import typer.main

import embkit as ek
from embkit._cli import app

MODULES = ["", ".optim", ".models", ".ops", ".metrics", ".datasets", ".bench", ".lab"]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return value.__name__ if isinstance(value, type) else repr(value)


def _arguments(function):
    """Each as "name kind default"."""
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {_default(p.default)}" for p in parameters]


def _members(name, kind):
    found = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("embkit"):
            continue
        for member in vars(base):
            if not member.startswith("_") or member in ("__len__", "__init__"):
                value = getattr(kind, member)
                found[f"{name}.{member}"] = _arguments(value) if inspect.isroutine(value) else []
    return found


def names(modules=MODULES):
    """Each public name's arguments, or an empty list if it is not called."""
    found = {}
    for suffix in modules:
        module = importlib.import_module(f"embkit{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            is_a_dict = isinstance(value, type) and issubclass(value, dict)  # it has no signature
            found[path] = _arguments(value) if callable(value) and not is_a_dict else []
            if isinstance(value, type):
                found |= _members(path, value)
    # Frozen tables have no public class, but `freeze` returns them.
    frozen = ek.freeze(ek.HashEmbeddingBag(["a"], 1), torch.float32)
    found |= _members("frozen bag", type(frozen))
    found |= _members("frozen table", type(frozen.table("a")))
    return {name: value for name, value in found.items() if not name.endswith(".__init__")}


def flags(command=None, path="embkit"):
    """Each command's arguments and options, with their defaults."""
    command = command or typer.main.get_command(app)
    found = {path: []}
    for parameter in command.params:
        default = parameter.default
        default = None if isinstance(default, enum.Enum) else default
        default = "required" if parameter.required else default
        found[path] += [f"{spelling} {default}" for spelling in parameter.opts]
        found[path] += [f"{spelling} {default}" for spelling in parameter.secondary_opts]
    for name, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{path} {name}")
    return found
