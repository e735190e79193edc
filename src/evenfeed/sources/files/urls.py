"""Takes URLs apart, so that what is secret in one reaches its server and nothing else."""

import posixpath
import re
from typing import NamedTuple

from evenfeed.errors import ConfigError

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://(.*)", re.DOTALL)
# A path may have an @ too. So one that follows a slash ends a login only if a password has begun,
# and a colon before digits begins a port, except in S3, which has no ports.
_LOGIN = re.compile(r"(?:[^/?]*|[^/:\[]*:(?!\d+(?:[/?]|$)).*)@", re.DOTALL)
_LOGIN_OF_S3 = re.compile(r"(?:[^/?]*|[^/:]*:.*)@", re.DOTALL)
# Options such as an endpoint follow the question mark. Without an equals sign, it is a wildcard.
_OPTIONS = re.compile(r"\?(?=[\w.-]+=)")
_SECRETS = re.compile(r"(?<=:/)(/?)[^\s/:]*:[^\s/]*@|\?[\w.-]+=[^\s'\"]*")
# S3, Google, Azure and CloudFront sign with these, and give them new values at each renewal.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|sig|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|s[eiprstv]|s[ip][pr]|srt|sdd|sk(oid|tid|[estv])",
    re.IGNORECASE,
)
_TOKEN = re.compile(r".*(token|api_?key)", re.IGNORECASE)


class Url(NamedTuple):
    """A plain path has only `path`. That of a URL begins with its host."""

    scheme: str = ""
    login: str = ""
    path: str = ""
    query: str = ""

    @classmethod
    def parse(cls, text: str) -> "Url":
        parts = _SCHEME.fullmatch(text)
        if parts is None:
            return cls(path=text)
        scheme, rest = parts.groups()
        found = (_LOGIN_OF_S3 if scheme == "s3" else _LOGIN).match(rest)
        login = found[0] if found else ""
        rest = rest.removeprefix(login)
        separator = r"\?" if cls(scheme).is_web else _OPTIONS
        path, *query = re.split(separator, rest, maxsplit=1)
        if re.search(r"[/?#]", login):
            raise ConfigError(
                f"The password or key in a URL of {scheme}:// has a character that would end it. "
                "Write / as %2F, ? as %3F and # as %23, as urllib.parse.quote(key, safe='') does."
            )
        return cls(scheme, login.removesuffix("@"), path, "".join(query))

    def __repr__(self) -> str:
        return self.prefix + self.path

    @property
    def prefix(self) -> str:
        return f"{self.scheme}://" if self.scheme else ""

    @property
    def is_web(self) -> bool:
        return self.scheme.removeprefix("fsspec+") in ("http", "https")

    @property
    def with_secrets(self) -> str:
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return self.prefix + login + self.path + query

    @property
    def selector(self) -> str:
        """The part of the query that may say which file is meant, as in `download?id=7`."""
        # A token may be all that tells files apart, unless the path itself names a file.
        names_a_file = bool(posixpath.splitext(self.path.partition("/")[2])[1])
        kept = []
        for option in self.query.split("&"):
            name = option.partition("=")[0]
            if not (_SIGNING.fullmatch(name) or (names_a_file and _TOKEN.fullmatch(name))):
                kept.append(option)
        return "&".join(kept)

    def hide(self, text: str) -> str:
        """Take this URL's secrets out of a message, and those of any other that it quotes."""
        if self.query:
            text = text.replace(f"?{self.query}", "")
        if self.login:
            text = text.replace(f"{self.login}@", "")
        return _SECRETS.sub(r"\1", text)
