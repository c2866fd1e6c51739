"""Turning a URL into a tensorstore spec."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import tensorstore as ts

from jdelta.errors import UsageError

Url = str | os.PathLike[str] | Mapping[str, Any] | ts.KvStore.Spec | ts.KvStore

TOKEN_VARIABLE = "JDELTA_RELAY_TOKEN"

# tensorstore counts retries, and says nothing while it makes them. So it makes a few quick ones,
# and `Store` goes on from there by the clock.
_RETRIES = {"max_retries": 2, "initial_delay": "0.05s", "max_delay": "0.2s"}


def make(url: str | os.PathLike[str] | Mapping[str, Any] | ts.KvStore.Spec) -> dict[str, Any]:
    """Returns the KvStore spec of a stream's folder, with retries and conditional writes set."""
    if isinstance(url, ts.KvStore.Spec):
        spec = url.to_json()
    elif isinstance(url, Mapping):
        spec = dict(url)
    elif isinstance(url, str | os.PathLike) and os.fspath(url):
        spec = _parse(os.fspath(url))
    else:
        raise UsageError(f"a stream's URL is a path, a URL or a tensorstore spec, not {url!r}")
    if spec.get("path"):  # It is a prefix, so "run" alone would mix with "run2".
        spec["path"] = f"{str(spec['path']).rstrip('/')}/"
    driver = spec.get("driver")
    if driver == "s3":  # Or the driver looks and then writes, which two publishers can both do.
        spec["use_conditional_write"] = True
    if driver in ("s3", "gcs", "http"):
        spec["context"] = {f"{driver}_request_retries": _RETRIES, **spec.get("context", {})}
    return spec


def describe(spec: Mapping[str, Any]) -> str:
    """Returns a name for messages, with no credentials in it."""
    driver, path = spec.get("driver"), spec.get("path", "")
    if driver == "http":
        url = urlsplit(str(spec.get("base_url")))
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}{path}"
    if "bucket" in spec:
        return f"{'gs' if driver == 'gcs' else driver}://{spec['bucket']}/{path}"
    return path if driver == "file" else f"{driver}://{path}"


def relay_token() -> str:
    """Reads the relays' secret, less the newline that its file ends in. It may be empty."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):  # tensorstore's refusal would quote it.
        raise UsageError(f"{TOKEN_VARIABLE} must be one line of ASCII")
    return token


def _parse(url: str) -> dict[str, Any]:
    scheme, separator, rest = url.partition("://")
    if not separator or scheme == "file":
        path = pathlib.Path(unquote(rest) if separator else url).expanduser().resolve()
        if path.is_file():
            raise UsageError(f"{path} is a file, and a stream is a folder")
        return {"driver": "file", "path": str(path)}
    bucket, _, path_in_bucket = rest.partition("/")
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "path": path_in_bucket}
    if scheme == "s3":
        return {"driver": "s3", "bucket": bucket, "path": path_in_bucket, **_aws_settings()}
    if scheme in ("http", "https"):
        token = relay_token()
        headers = [f"Authorization: Bearer {token}"] if token else []
        path_on_host = {"path": f"/{path_in_bucket}"}
        return {
            "driver": "http",
            "base_url": f"{scheme}://{bucket}",
            "headers": headers,
            **path_on_host,
        }
    if scheme == "memory":
        raise UsageError(
            "each opening of memory:// is a new store; open one with "
            'tensorstore.KvStore.open("memory://").result(), and give that to both sides'
        )
    raise UsageError(f"cannot open {url!r}: use a path, file://, s3://, gs:// or a relay's http://")


def _aws_settings() -> dict[str, Any]:
    """Returns settings from the usual AWS variables, which the S3 driver does not read itself."""
    env = os.environ
    settings: dict[str, Any] = {}
    if region := env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"):
        settings["aws_region"] = region
    if endpoint := env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"):
        settings["endpoint"] = endpoint.rstrip("/")
        settings.setdefault("aws_region", "us-east-1")
    if env.get("AWS_ACCESS_KEY_ID"):
        settings["aws_credentials"] = {"type": "environment"}
    return settings
