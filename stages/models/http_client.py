"""JSON requests to one model server. No proxy is used and no redirect is followed, so a key goes nowhere else."""

import re
from dataclasses import dataclass, field
from typing import Any

import orjson
import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ReadTimeoutError

from stages.messages import UserError

FIRST_WAIT, MAX_WAIT = 0.5, 30  # seconds before a retry
_BUSY = (408, 429, 500, 502, 503, 504)


class ServerError(UserError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Retry(urllib3.Retry):
    """Gives a silent server up at once, and caps the wait that a busy one asks for."""

    def increment(self, *arguments: Any, error: Exception | None = None, **options: Any) -> Any:  # type: ignore[override]
        if isinstance(error, ReadTimeoutError):
            raise error
        return super().increment(*arguments, error=error, **options)  # type: ignore[misc]

    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), MAX_WAIT)


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(repr=False)
    timeout: float | None  # seconds of silence
    retries: int = 0  # after a lost connection, or an answer that the server is busy

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or else GET."""
        status = None
        try:
            response = self._send(path, body)
            if (status := response.status) == 200:
                return orjson.loads(response.data)
            cause = f"answered {status}: {self._without_key(_message_in(response.data))[:500]}"
        except orjson.JSONDecodeError:
            cause = "answered with something other than valid JSON"
        except ReadTimeoutError:
            cause = f"did not answer within {self.timeout:g} seconds"
        except HTTPError as error:
            reason = error.reason if isinstance(error, MaxRetryError) and error.reason else error
            cause = f"cannot be reached: {self._without_key(str(reason.__cause__ or reason))}"
        raise ServerError(f"{self.url}{path} {cause}", status)

    def _send(self, path: str, body: dict[str, Any] | None) -> urllib3.BaseHTTPResponse:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        waits: dict[str, Any] = {"backoff_factor": FIRST_WAIT, "backoff_max": MAX_WAIT}
        retry = _Retry(self.retries, allowed_methods=None, status_forcelist=_BUSY, raise_on_status=False, **waits)
        method, content = ("POST", orjson.dumps(body)) if body else ("GET", None)
        with urllib3.PoolManager(headers=headers, retries=retry, timeout=self.timeout) as pool:
            return pool.request(method, self.url + path, body=content, redirect=False)

    def _without_key(self, text: str) -> str:
        """The server may have escaped the key's punctuation, as for JSON, Python, HTML or a URL."""
        forms = (
            one if one.isalnum() else rf"(?:\\*{re.escape(one)}|%\w\w|&#?\w+;|\\+u\w{{4}})" for one in self.key or ""
        )
        return re.sub("".join(forms), "***", text) if self.key else text


def _message_in(content: bytes) -> str:
    try:
        reply = orjson.loads(content)
        return str(reply.get("error", reply)["message"])
    except (ValueError, AttributeError, KeyError, TypeError):
        return " ".join(content.decode(errors="replace").split())
