"""Remembers the answer to a request, so that a repeated one needs neither Hydra nor the cache's records."""

import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.config.versions import sources_hash, tokenizer_libraries
from stages.files import digest_of, read_cached_json, write_atomically
from stages.libraries import default_engine
from stages.store.digests import Stamp, stamp

ENVIRONMENT = ("LMSTAGES_DATA", "HF_ENDPOINT", "DVC_GLOBAL_CONFIG_DIR", "HOME")


def forget_all(state: Path) -> None:
    """For when a result is replaced or removed, which no memo watches."""
    shutil.rmtree(state / "memo", ignore_errors=True)


class Memo:
    def __init__(self, state: Path, request: Any) -> None:
        """`request` is JSON that holds all that the caller gave."""
        installation = [sys.version, sources_hash(), tokenizer_libraries(), default_engine()]
        context = [str(state), os.getcwd(), installation, *map(os.environ.get, ENVIRONMENT)]
        self._path = state / "memo" / digest_of([request, context])

    def read(self) -> Any:
        """The remembered answer, or None if there is none or a file that it depended on has changed."""
        memo = read_cached_json(self._path) or {}
        if memo.pop("checksum", None) != digest_of(memo) or time.time() >= memo["expires"]:
            return None
        if any(stamp(path) != seen for path, seen in memo["watched"].items()):
            return None
        return memo["answer"]

    def write(self, answer: Any, watched: dict[str, Stamp], expires: float) -> None:
        memo = {"answer": answer, "watched": watched, "expires": expires}
        with suppress(OSError):  # a read-only home works without memos
            write_atomically(self._path, json.dumps(memo | {"checksum": digest_of(memo)}).encode())
