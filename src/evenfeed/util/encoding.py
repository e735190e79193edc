"""Turns the state of a caller's dataset or sampler into text and back, without running any code."""

import base64
import functools
import importlib
import io
import json
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.errors import StateError

_MAPPINGS = (dict, OrderedDict, Counter)
_COLLECTIONS = (tuple, set, frozenset)


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def to_text(values: list[Any], owner: str) -> str:
    """JSON. `owner` names whose state this is, for the error."""
    try:
        return json.dumps(_encode(values), separators=(",", ":"))
    except (pickle.PickleError, TypeError, ValueError, AttributeError, StateError) as error:
        raise StateError(
            f"The {owner}'s own state_dict() holds objects that cannot be saved and loaded safely. "
            "Return only numbers, strings, containers, arrays and tensors."
        ) from error


def from_text(text: str) -> Any:
    """Version 1 of a stream's state holds a PyTorch archive in place of the JSON."""
    return json.loads(text, object_hook=_decode) if text.startswith("[") else _from_archive(text)


def _encode(value: Any) -> Any:
    """What JSON would change or refuse becomes `{type name: content}`."""
    kind = type(value)
    torch = sys.modules.get("torch")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(item) for item in value]
    if kind in _COLLECTIONS:
        return {kind.__name__: _encode(list(value))}
    if kind in _MAPPINGS:
        return {kind.__name__: [_encode(list(pair)) for pair in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is np.ndarray or isinstance(value, np.generic):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return {"array" if kind is np.ndarray else "scalar": _encode(file.getvalue())}
    if torch is None:
        raise TypeError(f"{kind.__name__} is not a plain type")
    if kind is torch.Tensor and value.is_cpu and value.dtype is not torch.bfloat16:
        return {"tensor": _encode(value.numpy(force=True))}
    # PyTorch can save some more types safely, and programs can add their own to those.
    return {"archive": _to_archive(value)}


def _decode(tagged: dict[str, Any]) -> Any:
    [(name, content)] = tagged.items()
    return _DECODERS[name](content)


def _to_archive(value: Any) -> str:
    file = io.BytesIO()
    sys.modules["torch"].save(value, file)
    text = base64.b64encode(file.getvalue()).decode()
    # What cannot be loaded must fail now, not when the job has to resume.
    _from_archive(text)
    return text


def _from_archive(text: str) -> Any:
    torch = _import_torch()
    # Before that version, a crafted archive can run code even with weights_only (CVE-2025-32434).
    if torch.torch_version.TorchVersion(torch.__version__) < (2, 6):
        raise StateError(
            f"This state holds an archive of PyTorch's, which PyTorch {torch.__version__} cannot "
            "load safely. Upgrade it to 2.6 or later."
        )
    # Datasets keep NumPy generators' states here. Nothing that could run code is let in.
    examples: list[Any] = [np.zeros(1), np.int64(0)]
    allowed: list[Any] = [set, np.ndarray, np.dtype]
    # NumPy 2 has moved these functions, and the state may be from the other version.
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [_alias(example.__reduce__()[0], module) for example in examples]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def _alias(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    alias = functools.update_wrapper(functools.partial(function), function)
    alias.__module__ = module
    return alias


def _import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise StateError("This state holds PyTorch's data. Install torch to load it.") from error


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in _COLLECTIONS},
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "array": lambda data: np.load(io.BytesIO(data)),
    "scalar": lambda data: np.load(io.BytesIO(data))[()],
    "tensor": lambda array: _import_torch().from_numpy(array),
    "archive": _from_archive,
}
