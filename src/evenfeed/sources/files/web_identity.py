"""Gets the S3 keys of a Kubernetes service account, for a process that has been forked.

AWS's SDK asks STS for them from a thread, which a fork does not have. It waits in vain, and then
goes on with the node's own role, or with no signature at all.
"""

import configparser
import os
import time
import urllib.parse
import urllib.request
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

_SECONDS_TO_ANSWER = 10
_FIRST_PROCESS = os.getpid()


class Grant(NamedTuple):
    keys: dict[str, str]  # These are arguments of pyarrow's S3FileSystem.
    renew_at: float


def is_needed() -> bool:
    """Whether this process is a fork in which the SDK would turn to a web identity."""
    if os.getpid() == _FIRST_PROCESS:
        return False
    # The SDK tries these first.
    if any(map(_setting, ("access_key_id", "aws_access_key_id", "credential_process"))):
        return False
    return bool(_setting("role_arn") and _setting("web_identity_token_file"))


def ask_for_keys(region: str) -> Grant:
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
        with urllib.request.urlopen(endpoint, body, _SECONDS_TO_ANSWER) as answer:
            return _read_grant(ElementTree.parse(answer).getroot())
    except OSError as error:
        raise OSError(f"{endpoint} gave no keys for {form['RoleArn']}: {error}") from None


def _read_grant(answer: ElementTree.Element) -> Grant:
    def field(name: str) -> str:
        return answer.findtext(f".//{{*}}{name}", "").strip()

    keys = {
        "access_key": field("AccessKeyId"),
        "secret_key": field("SecretAccessKey"),
        "session_token": field("SessionToken"),
    }
    halfway = (time.time() + datetime.fromisoformat(field("Expiration")).timestamp()) / 2
    return Grant(keys, halfway)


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
