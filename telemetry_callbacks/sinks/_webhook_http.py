"""Makes one POST to a secret address. No error leaves here, since the HTTP client's errors may quote it."""

from __future__ import annotations

import base64
import re
import time
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_TIMEOUT_SECONDS = 5.0
_LONGEST_PAUSE = 600.0


class Answer(NamedTuple):
    """How a webhook answered a POST, and whether to try again. The status is 0 if it did not answer."""

    status: int  # 0 where none came
    reason: str  # safe to show
    is_transient: bool
    retry_after: float = 0.0


def is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(re.fullmatch(r"(?i)https?://[!-~]+", url) and parts.hostname and parts.port != 0)
    except ValueError:
        return False


def post(url: str, body: bytes) -> Answer:
    import http.client
    import ssl
    from urllib import request

    # Without the usual handlers every status is an answer, and no redirect turns the POST into a GET.
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler, request.UnknownHandler):
        opener.add_handler(handler())
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "telemetry-callbacks"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    try:
        message = request.Request(parts._replace(netloc=host).geturl(), body, headers)
        with opener.open(message, timeout=_TIMEOUT_SECONDS) as response:
            status, pause = response.status, _seconds(response.headers.get("Retry-After", ""))
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.__context__ or error
        is_final = isinstance(cause, (ssl.SSLCertVerificationError, ValueError))
        return Answer(0, type(cause).__name__, not is_final)
    return Answer(status, f"status {status}", status in (408, 429) or status >= 500, pause)


def _seconds(retry_after: str) -> float:
    """Give the pause that a `Retry-After` header asks for. The header holds seconds or a date."""
    from email.utils import mktime_tz, parsedate_tz

    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return min(float(retry_after), _LONGEST_PAUSE)
    date = parsedate_tz(retry_after)
    return 0.0 if date is None else min(mktime_tz(date) - time.time(), _LONGEST_PAUSE)
