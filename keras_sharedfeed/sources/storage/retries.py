"""Tries a request again if its failure may pass, and words the error without any secret."""

import contextlib
import email.utils
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from keras_sharedfeed.errors import BadValue, FeedError, HostUnreachable
from keras_sharedfeed.sources.storage.redaction import redacted

T = TypeVar("T")

TRIES, FIRST_PAUSE = 8, 0.1  # Each pause is about twice as long as the one before.
_LONGEST_PAUSE = 600  # seconds, whatever a server asks for
_LASTING = (
    *(FeedError, FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError),
    *(ImportError, TypeError, ValueError, NotImplementedError),
)


def retried(request: Callable[[], T], name: Callable[[], str], *urls: str) -> T:
    """`name` gives the file's name for an error, and `urls` hold the secrets to leave out."""
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(TRIES),
        wait=_pause,
        retry=tenacity.retry_if_exception(_may_pass),
        reraise=True,
    )
    try:
        return retrying(request)
    except FeedError:
        raise
    except Exception as error:
        cause = redacted(f"{type(error).__name__}: {error}", *urls)[:300]
        may_pass, lacks_package = _may_pass(error), isinstance(error, ImportError)
    # These are raised outside the handler, since the original error may hold secrets.
    if may_pass:
        raise HostUnreachable(
            f"{name()} failed {TRIES} times in a row ({cause}). Check the server and the network."
        )
    if lacks_package:
        raise BadValue(f"{name()} needs a package that is missing ({cause}). Install it.")
    raise BadValue(
        f"{name()} cannot be used ({cause}). Check the URL, your access to it, and storage_options."
    )


def status(error: BaseException) -> int:
    """The HTTP status behind an error, which each service's client keeps elsewhere, or 0."""
    if str(error).startswith("Forbidden: "):  # This is all that gcsfs tells.
        return 403
    holders = error, getattr(error, "response", None)
    found = (getattr(one, name, 0) for one in holders for name in ("status", "status_code", "code"))
    return next((code for code in found if isinstance(code, int) and 300 <= code < 600), 0)


def _may_pass(error: BaseException) -> bool:
    if code := status(error):
        return code >= 500 or code in (408, 429)
    is_denied = re.search("Credential|Authentication|Certificate", type(error).__name__)
    return isinstance(error, Exception) and not (isinstance(error, _LASTING) or is_denied)


def _pause(state: tenacity.RetryCallState) -> float:
    """Tenacity's own jitter would draw from `random`, which producers seed for the user's code."""
    own = FIRST_PAUSE * 2.0 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.5, 1.5)
    error = state.outcome and state.outcome.exception()
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = str(headers.get("Retry-After") or headers.get("RateLimit", "").partition("t=")[2])
    if seconds := re.match(r"\d+(?! )", asked):
        own += int(seconds[0])
    with contextlib.suppress(ValueError):
        own += max(0, email.utils.parsedate_to_datetime(asked).timestamp() - time.time())
    return min(own, _LONGEST_PAUSE)
