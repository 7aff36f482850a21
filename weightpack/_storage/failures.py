"""What a client's error means, whether to try again, and how to say it without secrets."""

import random
import re
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from weightpack._core.errors import (
    ExistsError,
    NotFoundError,
    StorageError,
    WeightpackError,
    printable,
)

T = TypeVar("T")

_PAUSES = (0.2, 0.5, 1.0, 2.0)
_MOST_SECONDS_PAUSED = 60
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class RefusedError(StorageError):
    """The server denies access, which some do for a file that is merely absent."""


def retried(request: Callable[[], T], is_broken_connection: Callable[[Exception], bool]) -> T:
    paused = 0.0
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            is_passing = status_of(error) in _PASSING_STATUSES or is_broken_connection(error)
            # Spread out, so that many readers do not all come back at once.
            pause = max(pause * random.SystemRandom().uniform(1, 1.25), _retry_after(error))
            paused += pause
            if not is_passing or isinstance(error, ssl.SSLError) or paused > _MOST_SECONDS_PAUSED:
                raise
        time.sleep(pause)
    return request()


def _retry_after(error: Exception) -> float:
    """The seconds that the server asks for. A date goes by the server's clock."""
    headers = getattr(error, "headers", None) or {}
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    then, now = parsedate_tz(asked), parsedate_tz(headers.get("Date", ""))
    try:
        return max(0, mktime_tz(then) - (mktime_tz(now) if now else time.time())) if then else 0
    except (ValueError, OverflowError):
        return 0


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs or s3fs."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def explain(error: Exception, action: str, cause: str) -> WeightpackError:
    status = status_of(error)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return NotFoundError(f"Can't {action}: it does not exist. Check the URL.")
    if isinstance(error, FileExistsError):
        return ExistsError(
            f"Can't {action}: another writer saved it meanwhile. Write to a new name."
        )
    if isinstance(error, PermissionError) or status in (401, 403):
        return RefusedError(f"Can't {action}: {cause}. Access was refused: check the credentials.")
    if seconds := _retry_after(error):
        advice = f"The server asks for a pause of {seconds:,.0f} s. Try again after that."
    elif status is None or status in _PASSING_STATUSES:
        advice = "Check the connection, and try again."
    else:
        advice = "The server rejects the request: check the URL and the storage options."
    return StorageError(f"Can't {action}: {cause}. {advice}")


def scrubbed(error: Exception, url: str, options: dict[str, Any]) -> str:
    """The client's own words, less what the URL and the options would give away."""
    if status := getattr(error, "status", None):
        kind, text = f"HTTP {status}", str(getattr(error, "message", ""))
    else:
        kind, text = f"{type(error).__name__}:", str(error)
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: redacted(found[0]), text)
    text = re.sub(r"\?\S+", "", text)
    secrets = [*re.findall(r"[:=?]([^/:=&@]+)(?=[@&]|$)", url), *_strings(options)]
    secrets += re.split(r"[/?#:]", "".join(re.findall(_LOGIN, url)).rstrip("@"))[1:]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 and "://" not in secret else text
    return printable(f"{kind} {text:.300}".rstrip(": ."))


# A password may hold a slash that should have been escaped. A port is not one.
_LOGIN = re.compile(r"(?<=://)(?:[^/?]*@|[^/?:@\[]*:(?![0-9]*[/?:])[^@]*@)")


def redacted(url: str) -> str:
    """Without its user, password and query."""
    return _LOGIN.sub("", url).partition("?")[0]


def _strings(options: Any) -> Iterator[str]:
    if isinstance(options, str):
        yield options
    for value in options.values() if isinstance(options, dict) else ():
        yield from _strings(value)
