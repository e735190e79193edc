"""Gives each process a client of its own for a store, with the options that the user gave."""

import configparser
import copy
import math
import os
import time
import urllib.parse
import urllib.request
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from evenfeed.errors import ConfigError
from evenfeed.sources.files.urls import Url
from evenfeed.util import versions

# Google's client would try again for a quarter of an hour, without a word.
_LONGEST_RETRY_OF_GCS = timedelta(seconds=3)
# An S3 client without keys looks for them as it is made. This stands in until a fork has its own.
_NO_KEY_YET = "none-yet"
_SECONDS_FOR_STS = 10
_FIRST_PROCESS = os.getpid()


def import_pyarrow() -> Any:
    versions.require("files")
    try:
        import pyarrow
        import pyarrow.fs
    except ImportError as error:
        raise ConfigError(
            f"Parquet and remote files need pyarrow: {error}. Install the files extra."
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
    if url.scheme == "s3" and not url.login and _needs_keys_from_sts():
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
        if kind == "s3" and _lacks_keys(arguments) and _needs_keys_from_sts():
            keys, renew_at = _ask_sts(client.region)
            return build({**arguments, **keys}), renew_at
    # Both libraries copy a file system by building a new one from its arguments.
    return copy.copy(client) if copies else client, math.inf


def _lacks_keys(arguments: dict[str, Any]) -> bool:
    has_other_way = arguments["anonymous"] or arguments["role_arn"]
    return not has_other_way and arguments["access_key"] in (None, _NO_KEY_YET)


def _needs_keys_from_sts() -> bool:
    """Whether this is a fork in which AWS's SDK would turn to a Kubernetes service account.

    The SDK asks STS for its keys from a thread, which a fork does not have. It waits in vain, and
    then goes on with the node's own role, or with no signature at all.
    """
    if os.getpid() == _FIRST_PROCESS:
        return False
    # The SDK tries these first.
    if any(map(_setting, ("access_key_id", "aws_access_key_id", "credential_process"))):
        return False
    return bool(_setting("role_arn") and _setting("web_identity_token_file"))


def _ask_sts(region: str) -> tuple[dict[str, str], float]:
    """Arguments for an S3FileSystem, and the time at which half of their life is over."""
    region = _setting("region", _setting("default_region", region))
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    endpoint = _setting("endpoint_url_sts", _setting("endpoint_url", f"sts.{region}.{domain}"))
    if "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    form = {
        "Action": "AssumeRoleWithWebIdentity",
        "Version": "2011-06-15",
        "RoleArn": _setting("role_arn"),
        "RoleSessionName": _setting("role_session_name", f"evenfeed-{os.getpid()}"),
        # Kubernetes replaces this file every few hours.
        "WebIdentityToken": Path(_setting("web_identity_token_file")).read_text().strip(),
    }
    try:
        body = urllib.parse.urlencode(form).encode()
        with urllib.request.urlopen(endpoint, body, _SECONDS_FOR_STS) as response:
            answer = ElementTree.parse(response)
    except OSError as error:
        raise OSError(f"{endpoint} gave no keys for {form['RoleArn']}: {error}") from None

    def field(name: str) -> str:
        return answer.findtext(f".//{{*}}{name}", "").strip()

    keys = {
        "access_key": field("AccessKeyId"),
        "secret_key": field("SecretAccessKey"),
        "session_token": field("SessionToken"),
    }
    return keys, (time.time() + datetime.fromisoformat(field("Expiration")).timestamp()) / 2


def _setting(name: str, default: str = "") -> str:
    return os.environ.get(f"AWS_{name.upper()}") or _read_profile().get(name) or default


def _read_profile() -> dict[str, str]:
    files = [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(map(os.path.expanduser, files), encoding="latin-1")
    except configparser.Error:
        # Its message would quote the line at fault, which may hold a key.
        return {}
    name = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default"
    sections = filter(parser.has_section, (f"profile {name}", name))
    return {key: value for section in sections for key, value in parser.items(section)}
