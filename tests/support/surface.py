"""Describes the public surface as plain data, so that a release's can be recorded and compared with today's."""

import dataclasses
import inspect

import typer

import tokenleap
from tokenleap.cli import app
from tokenleap.engine.options import Options
from tokenleap.training.options import TrainOptions

REQUIRED = "(required)"


def describe(model_folder):
    """Maps each public thing's name to what callers can rely on. The model is run to get objects that calls return."""
    surface = {}
    for name in tokenleap.__all__:
        surface |= _exported(name, getattr(tokenleap, name))
    for name, value in _returned(model_folder).items():
        surface |= _members(name, value)
    for name, options in {"Engine option": Options, "train option": TrainOptions}.items():
        surface |= {f"{name} {field.name}": repr(field.default) for field in dataclasses.fields(options)}
    for name, command in typer.main.get_command(app).commands.items():
        surface |= _command(name, command)
    return surface


def breaking_changes(released, current):
    """Whatever was removed or changed, and new required parameters of what existed. Flags may become repeatable,
    and a command's argument optional.
    """
    changes = [
        f"{name}: was {value}, is {current.get(name, 'gone')}"
        for name, value in released.items()
        if current.get(name) not in (value, value.replace("one value", "repeatable"))
        and not (" > argument " in name and value == REQUIRED and name in current)
    ]
    return changes + [
        f"{name}: is new and required"
        for name, value in current.items()
        if name not in released and REQUIRED in value and name.rpartition(" > ")[0] in released
    ]


def _exported(name, value):
    if not isinstance(value, type):
        return _callable(name, value) if callable(value) else {name: "attribute"}
    if issubclass(value, Exception):
        return {f"{name} is a {base.__name__}": "exception" for base in value.__mro__[:-2]}
    return _callable(name, value)


def _callable(name, function):
    entries = {name: "callable"}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.description
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            entries[f"{name} > {kind}"] = "accepted"
        else:
            place = kind if parameter.kind == parameter.KEYWORD_ONLY else f"{kind} {position}"
            default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
            entries[f"{name} > {parameter.name}"] = f"{place}, {default}"
    return entries


def _members(name, value):
    if isinstance(value, dict):
        return {f"{name}[{key}]": "key" for key in value}
    entries = {}
    for member in dir(value):
        if member in ("__iter__", "__enter__", "__exit__"):
            entries[f"{name}.{member}"] = "protocol"
        elif not member.startswith("_") and not hasattr(tuple, member):
            own = getattr(value, member)
            entries |= (
                _callable(f"{name}.{member}", own) if inspect.ismethod(own) else {f"{name}.{member}": "attribute"}
            )
    if isinstance(value, tuple):
        entries[f"{name} unpacks as"] = ", ".join(value._fields)
    return entries


def _returned(model_folder):
    engine = tokenleap.Engine.load(model_folder, "lookup", schedule="chain", threads=1)
    request = {"max_tokens": 24, "sampling": tokenleap.Sampling(temperature=0)}
    engine.generate("one two", **request)
    result = engine.generate("one two", **request)  # lookup now proposes the first answer
    with engine.begin("one two", **request) as generation:
        step = next(step for step in generation if step.spans)
    return {
        "engine": engine,
        "sampling": engine.sampling,
        "result": result,
        "stats": result.stats,
        "stats.as_dict()": result.stats.as_dict(),
        "drafter stats": result.stats.by_drafter["lookup"],
        "generation": generation,
        "step": step,
        "span": step.spans[0],
    }


def _command(name, command):
    entries, position = {f"tokenleap {name}": "command"}, 0
    for parameter in command.params:
        default = REQUIRED if parameter.required else repr(parameter.default)
        if parameter.param_type_name == "argument":
            entries[f"tokenleap {name} > argument {position}"] = default
            position += 1
            continue
        values = "switch" if parameter.is_flag else "repeatable" if parameter.multiple else "one value"
        for flag in (*parameter.opts, *parameter.secondary_opts):
            entries[f"tokenleap {name} > {flag}"] = f"{values}, {default}"
            if parameter.envvar:
                entries[f"tokenleap {name} > {flag} from the environment"] = parameter.envvar
    return entries
