"""Keeps the secrets of URLs and of `storage_options` out of messages and logs."""

import logging
import re
from collections.abc import Mapping

# The second form is a password with a slash that should have been escaped.
LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]*:(?!:|\d+[/?])\S*)@")
_QUERY = re.compile(r"(?i)(https?://[^\s?#]*)[?#][^\s'\"]*")
_PUBLIC = re.compile("endpoint|region")
_SHORTEST = 4  # A word of fewer characters would be found in any text.
# At DEBUG level they print URLs and the headers of requests.
_LIBRARIES = {"fsspec", "s3fs", "botocore", "aiobotocore", "gcsfs", "adlfs", "azure", "aiohttp"}

_known: set[str] = set()


def without_secrets(text: str) -> str:
    """Returns the text without the login or the query of any URL in it."""
    return _QUERY.sub(r"\1", LOGIN.sub("", text))


def redacted(text: str, *urls: str) -> str:
    """For what a library says, which may quote any part of `urls` or of the options."""
    parts = [part for url in urls for part in re.split("[:@]", "".join(LOGIN.findall(url)))]
    parts += (value for url in urls for value in re.findall(r"[?&][^=&]*=([^&]*)", url))
    for secret in sorted({*_known, *_words(parts)}, key=len, reverse=True):
        text = text.replace(secret, "...")
    return without_secrets(text)


def hide(options: Mapping[str, object]) -> None:
    """Keeps these options out of our messages, and out of the logs of the storage libraries."""
    _known.update(_words(options))
    for name in [*logging.root.manager.loggerDict]:
        if name.partition(".")[0] in _LIBRARIES:
            logging.getLogger(name).addFilter(_redact)


def _redact(record: logging.LogRecord) -> bool:
    cause = f" ({record.exc_info[0].__name__})" if record.exc_info and record.exc_info[0] else ""
    record.msg, record.args, record.exc_info = redacted(record.getMessage()) + cause, (), None
    return True


def _words(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if not _PUBLIC.search(str(key))]
    if isinstance(value, list | tuple):
        return [word for item in value for word in _words(item)]
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    words = value.split() if isinstance(value, str) else []
    return [word for word in words if len(word) >= _SHORTEST]
