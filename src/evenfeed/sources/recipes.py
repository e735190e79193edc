"""Names a function by all that decides what it gives, in the same way in every process.

A pickle cannot serve: it has the order of sets, the paths of source files and the state of caches,
and of a function that can be imported it has only the name.

The program's own code is taken by value, with whatever it refers to. Code that is installed is
taken by its name and its package's files.
"""

import copyreg
import dis
import functools
import hashlib
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from evenfeed.sources.files.base import FileDataset

_PLAIN = {type(None), type(...), bool, int, float, complex, str}
_MADE_AT_RUN_TIME = 1 << 9  # This is Py_TPFLAGS_HEAPTYPE.
# Beyond these, each start would spend long on looking.
_MOST_VALUES = 5_000_000
_MOST_ARRAY_BYTES = 1 << 30
# A dict of this size is a table to look things up in. A vocabulary's order differs by process.
_TABLE_ITEMS = 1000
# Code with these names takes values from outside the program, or finds them by their names.
_OPAQUE_GLOBALS = {"globals", "eval", "exec", "__import__"}
_OPAQUE_NAMES = {"environ", "getenv", "read_text", "read_bytes", "from_file", "from_pretrained"}
# What these have done shows in an object's state.
_CONSTRUCTORS = ("__init__", "__post_init__")
# A Hugging Face tokenizer changes the first two as it is used. The rest say where it came from.
_NOT_OF_A_TOKENIZER = (
    *("cache", "deprecation_warnings"),
    *("init_kwargs", "name_or_path", "vocab_file", "merges_file"),
)


class Unknowable(Exception):
    """The message goes on from "it"."""


def fingerprint(value: Any) -> str:
    """A text that changes whenever `value` does, or any code or data that it uses."""
    try:
        return _hash(ascii([sys.implementation.cache_tag, _Walk().describe(value)]).encode())
    except Unknowable:
        raise
    except Exception as error:
        raise Unknowable(f"holds something that cannot be compared ({error})") from error


def additions_to(files: FileDataset) -> list[Any]:
    """What a subclass of a file source adds: its code, and the attributes which that names."""
    members = _own_members(type(files))
    functions = [inspect.unwrap(each) for member in members for each in _functions_of(member[-1])]
    codes = [code for each in functions for code in _with_inner_code(each.__code__)]
    names = {name for code in codes for name in code.co_names}
    return [*members, *(item for item in vars(files).items() if item[0] in names)]


class _Walk:
    def __init__(self) -> None:
        # Each value is kept beside its text, so that no other can get its id.
        self._seen: dict[Any, tuple[str, Any]] = {}
        self._values = 0

    def describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN or (kind is tuple and set(map(type, value)) <= _PLAIN):
            return ascii(value)
        # A method is a new object each time that it is looked up.
        key = value if kind is MethodType else id(value)
        if key not in self._seen:
            self._seen[key] = "itself", value
            parts = self._parts(value)
            self._values += len(parts)
            if self._values > _MOST_VALUES:
                raise Unknowable(f"holds more than {_MOST_VALUES:,} values")
            text = ",".join([kind.__name__, *map(self.describe, parts)])
            self._seen[key] = _hash(text.encode()), value
        return self._seen[key][0]

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return list(value)
        if kind in (bytes, bytearray):
            return [_hash(value)]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        if kind is dict and len(value) >= _TABLE_ITEMS:
            return sorted(map(self.describe, value.items()))
        if kind in (dict, MappingProxyType):
            return list(value.items())
        if kind is CodeType:
            return _code_parts(value)
        if kind is FunctionType:
            return _function_parts(value)
        if kind is MethodType:
            return _method_parts(value)
        if isinstance(value, ModuleType):
            if not _is_installed(value.__name__):
                raise Unknowable(f"imports or passes on the module {value.__name__}")
            return [_installed_name(value.__name__)]
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            return _functions_of(value)
        return _object_parts(value)


def _hash(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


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
    return f"{module} {_release_of(module.partition('.')[0])}"


@functools.cache
def _release_of(package: str) -> str:
    """A project's own package is often installed again without a new version."""
    if package == "evenfeed" or package in sys.stdlib_module_names:
        return ""
    for record in _path_of(package).parent.parent.glob(f"{package}-*.dist-info/RECORD"):
        # It lists each file with its hash. Those of scripts depend on where Python is.
        lines = record.read_bytes().splitlines()
        return _hash(b"".join(line for line in lines if line.startswith(package.encode() + b"/")))
    path = _path_of(package)
    sources = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    return _hash(b"".join(each.read_bytes() for each in sources if each.is_file()))


# Functions


class _Use(NamedTuple):
    """A variable that code reads, and the attributes that it takes from that in a row."""

    is_global: bool
    name: str
    attributes: list[str]


def _code_parts(code: CodeType) -> list[Any]:
    """Comments, line numbers and the file's name are left out."""
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    return [code.co_code, code.co_exceptiontable, code.co_consts, *arguments, *names]


def _function_parts(function: FunctionType) -> list[Any]:
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    # This is there for `super()`, and the object brings its class.
    closure.pop("__class__", None)
    parts: list[Any] = [code, function.__defaults__, function.__kwdefaults__]
    if _is_installed(module):
        name = [_installed_name(module), code.co_qualname]
        # A decorator's wrapper has the module and the name of what it wraps.
        owner = function.__module__ or ""
        if "<locals>" not in function.__qualname__ and _is_installed(owner):
            wrapped = vars(function).get("__wrapped__")
            return [*name, _installed_name(owner), function.__qualname__, wrapped]
        # It was made for the program, whose values it holds.
        return [*name, *parts, *(cell.cell_contents for cell in closure.values())]

    uses = _uses_in(code)
    _refuse_opaque(function, uses)
    for use in uses:
        if use.is_global and use.name in function.__globals__:
            parts.append(_follow(function.__globals__[use.name], use.attributes))
        elif not use.is_global and use.name in closure:
            parts.append(_follow(closure[use.name].cell_contents, use.attributes))
    return [*parts, vars(function), *_imports_in(code)]


def _method_parts(method: MethodType) -> list[Any]:
    """Of an object that holds much else, such as a data module, only what is used counts."""
    function = method.__func__
    if isinstance(function, FunctionType) and not _is_installed(function.__module__ or ""):
        code = function.__code__
        if code.co_argcount and "__class__" not in code.co_freevars:
            own = [use for use in _uses_in(code) if use[:2] == (False, code.co_varnames[0])]
            return [function, *(_follow(method.__self__, use.attributes) for use in own)]
    return [function, method.__self__]


def _follow(value: Any, attributes: list[str]) -> Any:
    """`args.max_length` does not depend on the rank or the learning rate beside it."""
    for name in attributes:
        if type(value) is list and name == "append":
            # What a function only collects, such as statistics, cannot change what it gives.
            return name
        try:
            value = getattr(value, name)
        except AttributeError:
            break
    return value


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _instructions_in(code: CodeType) -> list[dis.Instruction]:
    found = (each for inner in _with_inner_code(code) for each in dis.get_instructions(inner))
    return [each for each in found if each.opname != "EXTENDED_ARG"]


def _uses_in(code: CodeType) -> list[_Use]:
    uses = []
    attributes: list[str] = []
    for instruction in _instructions_in(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(argument)
            continue
        attributes = []
        is_global = operation in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global or "LOAD_FAST" in operation or operation.endswith("DEREF"):
            # One instruction may load two variables. Attributes are then taken from the second.
            *others, last = argument if isinstance(argument, tuple) else [argument]
            uses += [_Use(is_global, name, []) for name in others]
            uses.append(_Use(is_global, last, attributes))
    return uses


def _imports_in(code: CodeType) -> list[ModuleType]:
    imports = [each for each in _instructions_in(code) if each.opname == "IMPORT_NAME"]
    return [importlib.import_module(each.argval) for each in imports]


def _refuse_opaque(function: FunctionType, uses: list[_Use]) -> None:
    names = {name for code in _with_inner_code(function.__code__) for name in code.co_names}
    variables = {use.name for use in uses if use.is_global}
    found = (names & _OPAQUE_NAMES) | (variables & _OPAQUE_GLOBALS)
    if "open" in variables and names.isdisjoint({"write", "print"}):
        found.add("open")
    if found:
        raise Unknowable(f"uses {min(found)} in {function.__qualname__}")


# Classes and objects


def _functions_of(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    return [member] if isinstance(member, FunctionType) else []


def _own_bases(kind: type) -> list[type]:
    """A class that is written in C has no code to look at, and may name no real module."""
    in_python = [base for base in kind.__mro__ if base.__flags__ & _MADE_AT_RUN_TIME]
    return [base for base in in_python if not _is_installed(base.__module__)]


def _own_members(kind: type) -> list[tuple[str, Any]]:
    """Those that the program has written for it, without constructors and Python's bookkeeping."""
    return [
        (name, member)
        for base in _own_bases(kind)
        for name, member in vars(base).items()
        if name not in _CONSTRUCTORS
        and (_functions_of(member) or not name.startswith(("__", "_abc_")))
    ]


def _behaviour_of(kind: type) -> list[Any]:
    installed = [base for base in kind.__mro__ if _is_installed(base.__module__)]
    names = [(_installed_name(base.__module__), base.__qualname__) for base in installed]
    return [kind.__name__, *names, *_own_members(kind)]


def _class_parts(kind: type) -> list[Any]:
    own = _own_bases(kind)
    return [*_behaviour_of(kind), *(vars(base).get(name) for base in own for name in _CONSTRUCTORS)]


def _object_parts(value: Any) -> list[Any]:
    kind = type(value)
    if isinstance(value, FileDataset):
        return [*additions_to(value), value.samples_by_file()]
    if _is_instance(value, "torch", "Tensor"):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.nbytes > _MOST_ARRAY_BYTES:
            raise Unknowable(f"holds an array of {value.nbytes:,} bytes")
        return [str(value.dtype), value.shape, _hash(value.ravel().view(np.uint8))]
    if _is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return [*_behaviour_of(kind), *_tokenizer_state(value)]

    reduce = copyreg.dispatch_table.get(kind)
    reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        # Such an object is pickled by its name. It may be a wrapper, as `functools.cache` makes.
        module = getattr(value, "__module__", None) or kind.__module__
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if not _is_installed(module):
            raise Unknowable(f"uses {module}.{reduced}, which does not show what it holds")
        return [_installed_name(module), reduced]
    # These are a function, its arguments, a state, and iterators over items and over pairs.
    build, arguments, state, items, pairs = (list(reduced) + [None] * 3)[:5]
    made_from = [each for each in (build, *arguments) if each is not kind]
    return [*_behaviour_of(kind), *made_from, state, list(items or ()), list(pairs or ())]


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
