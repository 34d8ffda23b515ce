"""Keeps a copy of an etcd key range, with a read and a watch through etcd's JSON gateway."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import Any

from etcd3gw.client import Etcd3Client

Json = dict[str, Any]
# A fact is a range request, with the count or the mod revision that etcd must return for it.
Fact = tuple[Json, int]


class StoreReplaced(Exception):
    """The store has been wiped or restored."""


def encode(text: str) -> str:
    return b64encode(text.encode(errors="surrogateescape")).decode()


def key_of(kv: Json) -> str:
    return b64decode(kv["key"]).decode(errors="surrogateescape")


def revision_of(kv: Json) -> int:
    return int(kv.get("mod_revision", 0))


@dataclass
class Mirror:
    # This is a prefix if it ends with "/", and otherwise a single key.
    start: str
    keys: dict[str, Json] = field(default_factory=dict)
    cursor: int = 0
    latest: str | None = None

    def key_range(self) -> Json:
        # "0" is the character after "/".
        end = self.start[:-1] + "0" if self.start.endswith("/") else self.start + "\0"
        return {"key": encode(self.start), "range_end": encode(end)}

    def apply(self, events: list[Json]) -> list[str]:
        """Applies watch events, and returns the keys that changed."""
        changed = []
        for kv in [event["kv"] for event in events if revision_of(event["kv"]) > self.cursor]:
            key, version = key_of(kv), int(kv.get("version", 0))
            known = int(self.keys.get(key, {}).get("version", 0))
            if version != known + 1 and not (version == 0 and known > 0):
                raise StoreReplaced
            if version:
                self.keys[key] = kv
            else:
                del self.keys[key]
            self.cursor, self.latest = revision_of(kv), key
            changed.append(key)
        return changed

    def facts(self, at_least: int, with_count: bool) -> list[Fact]:
        revision, facts = max(self.cursor, at_least), []
        if with_count or self.latest is None:
            facts.append(({**self.key_range(), "revision": revision, "count_only": True}, len(self.keys)))
        if self.latest is not None:
            facts.append(self.fact_of(self.latest, revision))
        return facts

    def facts_of_quiet(self, revision: int) -> list[Fact]:
        """Returns the facts that hold if the key range has not changed between the cursor and `revision`."""
        if self.cursor >= revision:
            return []
        key_range = {**self.key_range(), "revision": revision}
        later = {**key_range, "min_mod_revision": self.cursor + 1, "keys_only": True, "limit": 1}
        return [({**key_range, "count_only": True}, len(self.keys)), (later, 0)]

    def fact_of(self, key: str, revision: int) -> Fact:
        return {"key": encode(key), "revision": revision, "keys_only": True}, revision_of(self.keys.get(key, {}))


def ask(etcd: Etcd3Client, ranges: list[Json]) -> tuple[list[Json], int]:
    reply = etcd.transaction({"success": [{"request_range": each} for each in ranges]})
    return [each["response_range"] for each in reply["responses"]], int(reply["header"]["revision"])


def read(etcd: Etcd3Client, starts: list[str]) -> list[Mirror]:
    """Reads all the key ranges at one revision, and returns a mirror of each."""
    mirrors = [Mirror(start) for start in starts]
    answers, revision = ask(etcd, [mirror.key_range() for mirror in mirrors])
    for mirror, answer in zip(mirrors, answers, strict=True):
        keys = {key_of(kv): kv for kv in sorted(answer.get("kvs", []), key=revision_of)}
        mirror.keys, mirror.cursor, mirror.latest = keys, revision, next(reversed(keys), None)
    return mirrors


def check(etcd: Etcd3Client, facts: list[Fact]) -> tuple[bool, int]:
    """Returns whether all the facts hold, and the store's revision."""
    answers, revision = [], 0
    # By default, etcd allows 128 operations in a transaction.
    for start in range(0, len(facts), 128):
        more, revision = ask(etcd, [question for question, _ in facts[start : start + 128]])
        answers += more
    found = [
        int(answer.get("count", 0)) if question.get("count_only") else revision_of(answer.get("kvs", [{}])[0])
        for (question, _), answer in zip(facts, answers, strict=True)
    ]
    return found == [expected for _, expected in facts], revision


@contextmanager
def watch(etcd: Etcd3Client, mirrors: list[Mirror]) -> Iterator["SimpleQueue[Json]"]:
    """Opens a watcher for each mirror, whose id is the mirror's index. The last reply has `canceled` set."""
    creates = [{**each.key_range(), "start_revision": each.cursor + 1} for each in mirrors]
    body = "\n".join(json.dumps({"create_request": create}) for create in creates)
    stream = etcd.session.post(etcd.get_url("/watch"), data=body, stream=True, timeout=(3, None))
    replies: SimpleQueue[Json] = SimpleQueue()

    def forward_replies() -> None:
        with suppress(OSError, ValueError, KeyError), stream:
            for line in stream.iter_lines(chunk_size=65536):
                replies.put(json.loads(line)["result"])
        replies.put({"canceled": True})

    Thread(target=forward_replies, daemon=True).start()
    try:
        yield replies
    finally:
        # The stream may have ended already.
        with suppress(OSError, RuntimeError, ValueError):
            stream.raw.shutdown()
