"""Names a function by all that decides what it gives, in the same way in every process.

This is the hash of a pickle, with stand-ins where a plain one would not serve. That has the order
of sets and the state of caches, and of a function that can be imported it has only the name.

The program's own code is taken by value, with whatever it refers to. Code that is installed is
taken by its name and its package's files.
"""

import dis
import functools
import hashlib
import importlib
import inspect
import pickle
import sys
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_PLAIN = {type(None), bool, int, float, str, bytes, tuple}
_CACHED_FUNCTION = type(functools.cache(len))
# Beyond these, each start would spend long on looking.
_MOST_VALUES = 5_000_000
_MOST_ARRAY_BYTES = 1 << 30
# A dict of this size is a table to look things up in. A vocabulary's order differs by process.
_TABLE_ITEMS = 1000
# Code with these names takes values from outside the program, or finds them by their names.
_OPAQUE_NAMES = {
    *("globals", "eval", "exec", "__import__", "import_module", "environ", "getenv"),
    *("open", "load", "read_text", "read_bytes", "from_file", "from_pretrained"),
}
_CONSTRUCTORS = ("__init__", "__post_init__")
# A Hugging Face tokenizer changes the first two as it is used. The rest say where it came from.
_NOT_OF_A_TOKENIZER = (
    *("cache", "deprecation_warnings"),
    *("init_kwargs", "name_or_path", "vocab_file", "merges_file"),
)


class Unknowable(Exception):
    """The message goes on from "it"."""


class Versioned(ABC):
    """A file source, which can name its samples without reading them."""

    @abstractmethod
    def samples_by_file(self) -> list[tuple[str, int]]:
        """For each file in order, a name that changes whenever its samples do, and their count."""


def fingerprint(value: Any) -> str:
    """A text that changes whenever `value` does, or any code or data that it uses."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        _Pickler(SimpleNamespace(write=digest.update)).dump([sys.implementation.cache_tag, value])
    except Unknowable:
        raise
    except Exception as error:
        raise Unknowable(f"holds something that cannot be compared ({error})") from error
    return digest.hexdigest()


def additions_to(files: Versioned) -> list[Any]:
    """What a subclass of a file source adds: its code, and the attributes which that names."""
    members = _own_members(type(files))
    functions = [inspect.unwrap(_function_of(member)) for _, member in members]
    codes = [each.__code__ for each in functions if isinstance(each, FunctionType)]
    names = {name for code in codes for name in _names_in(code)}
    return [*members, *(item for item in vars(files).items() if item[0] in names)]


class _Pickler(pickle.Pickler):
    def __init__(self, sink: Any) -> None:
        super().__init__(sink, protocol=5)
        # Otherwise equal strings would be written differently if they are one object.
        self.fast = True
        # Each value is kept beside its number, so that no other can get its id.
        self._seen: dict[Any, tuple[int, Any]] = {}
        self._values = 0

    def persistent_id(self, value: Any) -> Any:
        """What is written in place of `value`. With None, it is pickled as usual."""
        self._values += 1
        if self._values > _MOST_VALUES:
            raise Unknowable(f"holds more than {_MOST_VALUES:,} values")
        if type(value) in _PLAIN:
            return None
        # A method is a new object each time that it is looked up.
        key = value if type(value) is MethodType else id(value)
        if key in self._seen:
            return self._seen[key][0]
        if type(value) is not frozenset:
            self._seen[key] = len(self._seen), value
        return _stand_in_for(value)


def _stand_in_for(value: Any) -> list[Any] | None:
    match value:
        case set() | frozenset():
            return ["set", *sorted(value, key=repr)]
        case dict() if type(value) is dict and len(value) >= _TABLE_ITEMS:
            return ["table", *sorted(value.items(), key=repr)]
        case MappingProxyType():
            return list(value.items())
        case CodeType():
            # Comments, line numbers and the file's name are left out.
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = value.co_names, value.co_varnames, value.co_freevars
            return [value.co_code, value.co_exceptiontable, value.co_consts, *arguments, *names]
        case FunctionType():
            return _function_parts(value)
        case MethodType(__func__=FunctionType() as function):
            return _function_parts(function, value.__self__)
        case MethodType():
            return [value.__func__, value.__self__]
        case ModuleType():
            return [_installed_name(value.__name__)]
        case type():
            bases = [base for base in value.__mro__ if _is_installed(base.__module__)]
            installed = [(_installed_name(base.__module__), base.__qualname__) for base in bases]
            return [value.__name__, *installed, *_own_members(value)]
        case Versioned():
            return [*additions_to(value), value.samples_by_file()]
        case np.ndarray() if value.nbytes > _MOST_ARRAY_BYTES:
            raise Unknowable(f"holds an array of {value.nbytes:,} bytes")
    if _function_of(value) is not value:
        return [_function_of(value)]
    if inspect.isbuiltin(value) and value.__module__:
        return [_installed_name(value.__module__), value.__qualname__]
    if _is_instance(value, "torch", "Tensor"):
        return [value.numpy(force=True)]
    if _is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return [type(value), *_tokenizer_state(value)]
    # What the program keeps out of its pickles, such as a tokenizer, counts all the same.
    hook = type(value).__getstate__
    if isinstance(hook, FunctionType) and not _is_installed(hook.__module__):
        return [type(value), object.__getstate__(value), hook(value)]
    return None


# Installed code


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "evenfeed" or package in sys.builtin_module_names:
        return True
    if package in ("__main__", "__mp_main__") or package not in sys.modules:
        return False
    path = _path_of(package)
    in_packages = "site-packages" in path.parts or "dist-packages" in path.parts
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


def _path_of(package: str) -> Path:
    names = vars(sys.modules[package])
    return Path(names.get("__file__") or next(iter(names.get("__path__", ())), ""))


def _installed_name(module: str) -> str:
    if not _is_installed(module):
        raise Unknowable(f"imports or passes on the module {module}")
    return f"{module} {_release_of(module.partition('.')[0])}"


@functools.cache
def _release_of(package: str) -> str:
    """A project's own package is often installed again without a new version."""
    if package == "evenfeed" or package in sys.stdlib_module_names:
        return ""
    path = _path_of(package)
    for record in path.parent.parent.glob(f"{package}-*.dist-info/RECORD"):
        # It lists each file with its hash. Those of scripts depend on where Python is.
        lines = record.read_bytes().splitlines()
        return fingerprint([line for line in lines if line.startswith(package.encode() + b"/")])
    files = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    return fingerprint([each.read_bytes() for each in files if each.is_file()])


# Functions


def _function_parts(function: FunctionType, *bound_to: Any) -> list[Any]:
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    parts: list[Any] = [code, function.__defaults__, function.__kwdefaults__]
    if _is_installed(module):
        name = [_installed_name(module), code.co_qualname, *bound_to]
        # A decorator's wrapper has the module and the name of what it wraps.
        owner = function.__module__ or ""
        if "<locals>" not in function.__qualname__ and _is_installed(owner):
            wrapped = vars(function).get("__wrapped__")
            return [*name, _installed_name(owner), function.__qualname__, wrapped]
        # It was made for the program, whose values it holds.
        return [*name, *parts, *(cell.cell_contents for cell in cells.values())]

    names = _names_in(code)
    # A file that is only written, such as a log, cannot change the tokens.
    if "write" in names or "print" in names:
        names.discard("open")
    if opaque := names & _OPAQUE_NAMES:
        raise Unknowable(f"uses {min(opaque)} in {function.__qualname__}")
    variables = {name: cell.cell_contents for name, cell in cells.items() if name != "__class__"}
    # Of an object that holds much else, such as a data module, only what is read counts.
    if bound_to and code.co_argcount and "super" not in names:
        variables[code.co_varnames[0]] = bound_to[0]
    else:
        parts += bound_to
    return [*parts, vars(function), *_values_read(code, function.__globals__, variables)]


def _values_read(code: CodeType, globals: dict[str, Any], variables: dict[str, Any]) -> list[Any]:
    """`args.max_length` does not depend on the rank or the learning rate beside it."""
    values: list[Any] = []
    has_just_loaded = False
    for instruction in _instructions_in(code):
        operation, argument = instruction.opname, instruction.argval
        takes_attribute = has_just_loaded and operation in ("LOAD_ATTR", "LOAD_METHOD")
        has_just_loaded = False
        if takes_attribute and type(values[-1]) is list and argument == "append":
            # What a function only collects, such as statistics, cannot change what it gives.
            values.pop()
        elif takes_attribute and hasattr(values[-1], argument):
            values[-1] = getattr(values[-1], argument)
            has_just_loaded = True
        elif operation == "IMPORT_NAME":
            values.append(importlib.import_module(argument))
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in globals:
            values.append(globals[argument])
            has_just_loaded = True
        elif "LOAD_FAST" in operation or operation.endswith("DEREF"):
            # One instruction may load two variables. Attributes are then taken from the second.
            names = argument if isinstance(argument, tuple) else [argument]
            values += [variables[name] for name in names if name in variables]
            has_just_loaded = names[-1] in variables
    # The code may call a class. An object that exists already shows what its constructor did.
    bases = [base for each in values if isinstance(each, type) for base in each.__mro__]
    return [*values, *(vars(base).get(name) for base in bases for name in _CONSTRUCTORS)]


def _instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions_in(constant)


def _names_in(code: CodeType) -> set[str]:
    """Those of globals and attributes."""
    return {each.argval for each in _instructions_in(code) if each.opcode in dis.hasname}


# Classes and objects


def _function_of(member: Any) -> Any:
    """The function inside one of Python's own wrappers. Anything else comes back as it is."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, (staticmethod, classmethod, _CACHED_FUNCTION)):
        return member.__wrapped__
    return member


def _own_members(kind: type) -> list[tuple[str, Any]]:
    """Those that the program has written for it. Of a constructor, only the code counts."""
    return [
        (name, member.__code__ if name in _CONSTRUCTORS else member)
        for base in kind.__mro__
        if not _is_installed(base.__module__)
        for name, member in vars(base).items()
        if isinstance(_function_of(member), FunctionType) or not name.startswith(("__", "_abc_"))
    ]


def _is_instance(value: Any, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _tokenizer_state(tokenizer: Any) -> list[Any]:
    state = {key: each for key, each in vars(tokenizer).items() if key not in _NOT_OF_A_TOKENIZER}
    if tokenizer.is_fast:
        backend = state["_tokenizer"].to_str().encode()
        # Before this come the truncation and the padding, which each call sets anew.
        state["_tokenizer"] = backend[backend.index(b'"added_tokens":') :]
        # The backend has these too, and is much quicker to go through.
        state |= {"_vocab": None, "_merges": None}
    return sorted(state.items())
