"""Gives each process a client of its own for a store, with the options that the user gave."""

import copy
import math
import os
import time
from datetime import timedelta
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.sources.files import web_identity
from evenfeed.sources.files.urls import Url

# Google's client would try again for a quarter of an hour, without a word.
_LONGEST_RETRY_OF_GCS = timedelta(seconds=3)
# An S3 client without keys looks for them as it is made. This stands in until a fork has its own.
_NO_KEY_YET = "none-yet"


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.fs
    except ImportError as error:
        raise ConfigError(
            f"Reading files needs pyarrow: {error}. Install the files extra."
        ) from error
    return pyarrow


class Clients:
    """One that a fork inherits shares its connections, and may be given another's bytes.

    `url` is what pyarrow made `filesystem` from, if anything. A copy lacks some of a URL's options,
    such as Azure's kind of credential, so other processes make theirs from the URL too.
    """

    def __init__(self, filesystem: Any, url: Url | None = None) -> None:
        kind = kind_of(filesystem)
        if url and kind == "s3" and "region=" not in url.query:
            # This saves each worker from asking where the bucket is.
            url = url._replace(query=f"region={filesystem.region}&{url.query}".rstrip("&"))
        self._url = url
        self._given = None if url else filesystem
        self._loses_options = kind == "abfs" and not copy.copy(filesystem).equals(filesystem)
        self._first = {os.getpid(): filesystem}
        # This has each process's client, and the time at which its keys are to be renewed.
        self._ready: dict[int, tuple[Any, float]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_first": {}, "_ready": {}}

    def get(self) -> Any:
        pid = os.getpid()
        if pid not in self._ready or time.time() >= self._ready[pid][1]:
            self._ready[pid] = self._make(pid)
        return self._ready[pid][0]

    def _make(self, pid: int) -> tuple[Any, float]:
        if pid in self._first:
            return _adjusted(self._first[pid])
        if self._url:
            return _adjusted(open_url(self._url)[0])
        if self._loses_options:
            raise ConfigError(
                "pyarrow cannot copy the credentials of this Azure filesystem to a worker process. "
                "Pass its URL as the path, with the options, and no filesystem."
            )
        return _adjusted(self._given, copies=True)


def open_url(url: Url) -> tuple[Any, str]:
    """pyarrow's file system for a URL, and the path in it."""
    if url.scheme == "s3" and not url.login and web_identity.is_needed():
        url = url._replace(login=f"{_NO_KEY_YET}:{_NO_KEY_YET}")
    client, path = import_pyarrow().fs.FileSystem.from_uri(url.with_secrets)
    return client, path


def kind_of(filesystem: Any) -> str:
    """The name that pyarrow or fsspec has for this kind of store, such as "s3"."""
    fs = import_pyarrow().fs
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return kind_of(filesystem.base_fs)
    if isinstance(filesystem, fs.FileSystem):
        return str(filesystem.type_name)
    protocol = filesystem.protocol
    return f"fsspec+{protocol if isinstance(protocol, str) else protocol[0]}"


def _adjusted(client: Any, *, copies: bool = False) -> tuple[Any, float]:
    """A client that works in this process, and the time at which it must be made again."""
    fs = import_pyarrow().fs
    if isinstance(client, fs.SubTreeFileSystem):
        base, renew_at = _adjusted(client.base_fs, copies=copies)
        return fs.SubTreeFileSystem(client.base_path, base), renew_at

    kind = kind_of(client)
    if kind in ("gcs", "s3"):
        # pyarrow shows a client's arguments only by how it is pickled.
        build, (arguments,) = client.__reduce__()
        if kind == "gcs" and arguments["retry_time_limit"] is None:
            return build({**arguments, "retry_time_limit": _LONGEST_RETRY_OF_GCS}), math.inf
        if kind == "s3" and _lacks_keys(arguments) and web_identity.is_needed():
            grant = web_identity.ask_for_keys(client.region)
            return build({**arguments, **grant.keys}), grant.renew_at
    # Both libraries copy a file system by building a new one from its arguments.
    return copy.copy(client) if copies else client, math.inf


def _lacks_keys(arguments: dict[str, Any]) -> bool:
    has_other_way = arguments["anonymous"] or arguments["role_arn"]
    return not has_other_way and arguments["access_key"] in (None, _NO_KEY_YET)
