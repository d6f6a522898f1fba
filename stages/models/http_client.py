"""JSON requests to one model server. No proxy is used and no redirect is followed, so a key goes nowhere else."""

import http.client
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import orjson

from stages.messages import UserError

FIRST_WAIT, MAX_WAIT = 0.5, 30  # seconds before a retry
_BUSY = (408, 429, 500, 502, 503, 504)


class ServerError(UserError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(repr=False)
    timeout: float | None  # seconds of silence
    retries: int = 0  # after a lost connection, or an answer that the server is busy

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or else GET."""
        for attempt in range(self.retries + 1):
            wait, status = FIRST_WAIT * 2**attempt, None
            try:
                status, retry_after, content = self._send(path, body)
                if status == 200:
                    return orjson.loads(content)
                cause = f"answered {status}: {self._without_key(_message_in(content))[:500]}"
                wait = max(wait, int(retry_after)) if retry_after.isdecimal() else wait
            except orjson.JSONDecodeError:
                cause = "answered with something other than valid JSON"
            except TimeoutError:
                cause = f"did not answer within {self.timeout:g} seconds"
                break
            except (OSError, http.client.HTTPException) as error:
                cause = f"cannot be reached: {self._without_key(str(error))}"
            if status not in (None, *_BUSY) or attempt == self.retries:
                break
            time.sleep(min(wait, MAX_WAIT))
        raise ServerError(f"{self.url}{path} {cause}", status)

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, str, bytes]:
        parts = urlsplit(self.url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        with closing(connect(parts.netloc, timeout=self.timeout)) as connection:
            connection.request("POST" if body else "GET", parts.path + path, body and orjson.dumps(body), headers)  # type: ignore[arg-type]
            response = connection.getresponse()
            return response.status, response.getheader("Retry-After", ""), response.read()

    def _without_key(self, text: str) -> str:
        return text.replace(self.key, "***") if self.key else text


def _message_in(content: bytes) -> str:
    try:
        reply = orjson.loads(content)
        return str(reply.get("error", reply)["message"])
    except (ValueError, AttributeError, KeyError, TypeError):
        return " ".join(content.decode(errors="replace").split())
