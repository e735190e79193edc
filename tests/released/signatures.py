"""Describes the public names, and finds the changes that would break a caller of the release."""

import argparse
import builtins
import contextlib
import importlib
import inspect
import runpy
from pathlib import Path
from unittest import mock

import evenfeed
from tests.released import pickles
from tests.released.golden import FOLDER, plain

ADAPTERS = ["torch", "jax", "accelerate", "transformers", "lightning", "vision", "lerobot"]
PACKAGES = ["evenfeed", *(f"evenfeed.{adapter}" for adapter in ADAPTERS)]
PROTOCOLS = {
    f"__{name}__" for name in ("call", "enter", "exit", "getitem", "getitems", "iter", "len")
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
REQUIRED = "required"
# The mixin once passed these on unchanged. A trainer still has them, from transformers.
INHERITED = {"get_batch_samples", "training_step"}


def exported(package):
    module = importlib.import_module(package)
    return {f"{package}.{name}": getattr(module, name) for name in module.__all__}


def examples(folder):
    """Instances by their names, since a class does not show the attributes that they have."""
    from accelerate import Accelerator

    from evenfeed import lerobot, lightning, torch, vision
    from evenfeed.accelerate import prepare

    Path(folder, "cats").mkdir()
    Path(folder, "cats", "0.jpg").touch()
    images, contexts = vision.ImageFolder(folder), []
    loader = evenfeed.Loader(range(2), 1, transform=lambda x, c: contexts.append(c) or x)
    _, step = next(loader.steps())
    try:
        evenfeed.Loader(range(2), 1, transform=lambda x, context: 1 / 0).peek()
    except evenfeed.SampleError as error:
        failure = error
    instances = [make() for make, _ in pickles.OBJECTS.values()]
    instances += [loader, step, contexts[0], loader.stats(), failure, images]
    return {
        **{f"evenfeed.{type(instance).__name__}": instance for instance in instances},
        "evenfeed.torch.DataLoader": torch.DataLoader(range(2)),
        "evenfeed.lightning.LoaderCheckpoint": lightning.LoaderCheckpoint(),
        "evenfeed.vision.CropFlipNormalize": vision.CropFlipNormalize(0, 1),
        "evenfeed.vision.ImageFolder": images,
        "evenfeed.lerobot.Episodes": lerobot.episodes(FOLDER.parent / "lerobot" / "v3.0"),
        "prepare()": prepare(Accelerator(cpu=True), torch.DataLoader(range(2))),
        "naflex_loader()": vision.naflex_loader(images, seq_lens=[4], global_max_tokens=32),
    }


def parameters(function):
    """`[name, kind, default]` for each one but `self`."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name, default = "*", None  # No caller can tell what these are named.
        if name != "self":
            found.append([name, parameter.kind.name, default])
    return found


def _is_own(kind):
    return kind.__module__.partition(".")[0] == "evenfeed"


def _members(kind, instance):
    """The parameters of each method, and None for any other member."""
    names = {name for base in kind.__mro__ if _is_own(base) for name in vars(base)}
    names |= set(getattr(instance, "__dict__", ()))
    members = {}
    for name in sorted(names):
        if name in PROTOCOLS:
            members[name] = None
        elif not name.startswith("_"):
            member = getattr(kind, name, None)
            members[name] = parameters(member) if callable(member) else None
    return members


def _bases(kind):
    public = {**vars(builtins), **exported("evenfeed")}
    return sorted(
        name for name, value in public.items() if any(value is b for b in kind.__mro__[1:-1])
    )


def describe(instances):
    described = {}
    for package in PACKAGES:
        for name, value in exported(package).items():
            entry = described[name] = {}
            # Only loaders make Steps, and most errors are made as Python's own are.
            if not inspect.isclass(value) or (
                value is not evenfeed.Step and inspect.isfunction(value.__init__)
            ):
                entry["parameters"] = parameters(value)
            if inspect.isclass(value):
                entry |= {"bases": _bases(value), "members": _members(value, instances.get(name))}
    for name in ("prepare()", "naflex_loader()"):
        described[name] = {"members": _members(type(instances[name]), instances[name])}
    # A prepared loader passes on whatever it lacks itself.
    passed_on = described["evenfeed.torch.DataLoader"]["members"].items()
    passed_on = {
        name: member for name, member in passed_on if hasattr(instances["prepare()"], name)
    }
    described["prepare()"]["members"] = passed_on | described["prepare()"]["members"]
    return described


def breaks_calls(old, new):
    """Whether the parameters have changed by more than additions that no old call notices."""
    known = {(name, kind): default for name, kind, default in old}
    if [(name, kind) for name, kind, _ in new if (name, kind) in known] != list(known):
        return True
    positional = [parameter[:2] for parameter in old if parameter[1] in POSITIONAL]
    if [parameter[:2] for parameter in new[: len(positional)]] != positional:
        return True
    for name, kind, default in new:
        if (name, kind) not in known:
            if default == REQUIRED:
                return True
        elif known[name, kind] not in (default, REQUIRED):
            return True
    return False


def changes(name, released, instances):
    if name.endswith("()"):
        value, subjects = None, [instances[name]]
    else:
        value = exported(name.rpartition(".")[0])[name]
        subjects = [instances.get(name, value)]
        if name not in instances:  # What it inherits may be an attribute of instances alone.
            subjects += [instances[base] for base in released.get("bases", ()) if base in instances]

    found = []
    if "parameters" in released and breaks_calls(released["parameters"], parameters(value)):
        found.append(f"It takes {parameters(value)}, and took {released['parameters']}.")
    if "bases" in released:
        found += [f"It is no {base}." for base in released["bases"] if base not in _bases(value)]
    for member, old in released.get("members", {}).items():
        if name.startswith("evenfeed.transformers.") and member in INHERITED:
            continue
        # Python looks for special methods on the class, and a property may raise when it is read.
        holders = [s if inspect.isclass(s) else type(s) for s in subjects]
        holders = holders if member in PROTOCOLS else holders + subjects
        holder = next((holder for holder in holders if hasattr(holder, member)), None)
        if holder is None:
            found.append(f"It has no {member}.")
        elif old is not None and breaks_calls(old, new := parameters(getattr(holder, member))):
            found.append(f"Its {member} takes {new}, and took {old}.")
    return found


def commands():
    """The arguments of each command, from the parser that `python -m evenfeed` builds."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("evenfeed", run_name="__main__")
    [parsers] = [a.choices for a in parse.call_args.args[0]._actions if isinstance(a.choices, dict)]
    return plain({name: _arguments(parser) for name, parser in parsers.items()})


def _arguments(parser):
    found, places = {}, iter(range(len(parser._actions)))
    for action in parser._actions:
        for flag in action.option_strings or [f"positional {next(places)}"]:
            names = ("required", "nargs", "default", "const", "choices")
            found[flag] = {name: getattr(action, name) for name in names}
    return found
