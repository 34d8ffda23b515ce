"""Follows one kind as docs/protocol.md describes, for a client that cannot ask etcd for progress."""

import random
import time
from base64 import b64decode
from collections.abc import Callable
from queue import Empty
from typing import TypeVar

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from google.protobuf import json_format
from google.protobuf.message import Message
from ksr.v1.status_pb2 import Live
from mirror import Fact, Mirror, OtherHistory, check, read, revision_of, watch

PROBE_SECONDS = 10
LULL_SECONDS = 0.25
LONGEST_DISTRUST_SECONDS = 60
M = TypeVar("M", bound=Message)


class LostPlace(Exception):
    """etcd has compacted changes that were missed."""


def decode(value: bytes, message: M) -> M:
    if value.startswith(b"{"):
        return json_format.Parse(value, message, ignore_unknown_fields=True)
    message.ParseFromString(value)
    return message


class Follower:
    def __init__(
        self,
        etcd: Etcd3Client,
        home: str,
        kind: str,
        on_change: Callable[[str, bytes | None], None],
        on_doubt: Callable[[str | None], None],
    ) -> None:
        self.etcd, self.on_change, self.on_doubt = etcd, on_change, on_doubt
        self.status = Mirror(f"{home}status/{kind}/")
        self.lag = Mirror(f"{home}status/behind/{kind}")
        self.objects = Mirror(f"{home}{kind}/")
        # Why everything must be read, if it must.
        self.reload: str | None = "start"
        self.held_deletes: set[str] = set()
        self.must_confirm = False
        self.known_term = 0
        self.doubt: str | None = ""

    def run(self) -> None:
        while True:
            try:
                if self.reload:
                    self.load()
                self.follow()
            except OtherHistory:
                self.reload = "replaced" if self.objects.cursor else "start"
            except LostPlace:
                self.reload = self.reload or "lost"
            # The client passes on some of its HTTP library's errors, which are OSErrors.
            except (Etcd3Exception, OSError):
                self.tell("disconnected")
                time.sleep(random.uniform(0.2, 2))

    def tell(self, doubt: str | None) -> None:
        if doubt != self.doubt:
            self.doubt = doubt
            self.on_doubt(doubt)

    def is_complete(self) -> bool:
        return self.status.start + "complete" in self.status.keys

    def term(self) -> int:
        """0 while no reflector is live."""
        live = self.status.keys.get(self.status.start + "live", {})
        return decode(b64decode(live.get("value", "")), Live()).since_unix_ms if "lease" in live else 0

    def load(self) -> None:
        has_waited = self.wait_until_fit()
        if has_waited or self.reload != "start":
            self.tell("incomplete" if self.reload != "lost" else "behind")
            time.sleep(random.uniform(0, min(2 + len(self.objects.keys) / 1000, 30)))
        old = self.objects
        self.status, self.lag, new = read(self.etcd, [self.status.start, self.lag.start, old.start])
        was_unseen = any(revision_of(kv) <= old.cursor and old.keys.get(key) != kv for key, kv in new.keys.items())
        if self.reload == "lost" and (was_unseen or new.cursor < old.cursor):
            raise OtherHistory
        self.objects, self.reload, self.must_confirm = new, None, False
        self.publish([*old.keys.keys() - new.keys.keys(), *new.keys])

    def wait_until_fit(self) -> bool:
        """Watches the markers until the store may be read. Gives whether it had to."""
        [self.status] = read(self.etcd, [self.status.start])
        steady_since, is_at_work = time.monotonic(), False

        def is_fit() -> bool:
            if self.reload != "replaced":
                return self.reload == "lost" or self.is_complete()
            if time.monotonic() > steady_since + LONGEST_DISTRUST_SECONDS:
                return self.term() > 0 or not self.is_complete()
            return self.is_complete() and (is_at_work or self.term() > self.known_term)

        if is_fit():
            return False
        self.tell("incomplete")
        with watch(self.etcd, [self.status]) as replies:
            while not is_fit():
                try:
                    reply = replies.get(timeout=PROBE_SECONDS)
                except Empty:
                    self.etcd.status()
                    continue
                if reply.get("canceled"):
                    raise ConnectionError
                for key in self.status.apply(reply.get("events", [])):
                    steady_since, is_at_work = time.monotonic(), is_at_work or key in self.status.keys
        return True

    def holds(self, at_least: int, facts: list[Fact]) -> tuple[bool, int]:
        """Checks the markers, and these facts."""
        try:
            return check(self.etcd, self.status.facts(at_least, with_count=True) + facts)
        except Etcd3Exception as error:
            if "future revision" in str(error.detail_text):
                raise OtherHistory from error
            if "compacted" in str(error.detail_text):
                raise LostPlace from error
            raise

    def follow(self) -> None:
        """Returns when the watchers must be started again."""
        is_same, revision = self.holds(0, self.objects.facts(0, with_count=True))
        if not is_same:
            raise OtherHistory
        mirrors = [self.status, self.lag, self.objects]
        resumed_at, probe_time = revision, time.monotonic() + PROBE_SECONDS
        with watch(self.etcd, mirrors) as replies:
            while True:
                try:
                    reply = replies.get(timeout=LULL_SECONDS)
                except Empty:
                    reply = {}
                if reply.get("compact_revision"):
                    raise LostPlace
                if reply.get("canceled"):
                    raise ConnectionError
                mirror = mirrors[int(reply.get("watch_id", 0))]
                was_complete, events = self.is_complete(), reply.get("events", [])
                changed = mirror.apply(events)
                if reply.keys() - {"watch_id"} == {"header"}:
                    mirror.cursor = max(mirror.cursor, int(reply["header"]["revision"]))
                # In these cases a marker that has yet to come may say that the deletes mean nothing.
                if changed and (revision_of(events[0]["kv"]) <= resumed_at or not self.objects.keys):
                    self.must_confirm = True
                self.must_confirm |= self.is_complete() and not was_complete
                if changed or not reply:
                    self.publish(changed if mirror is self.objects else [])
                if time.monotonic() > probe_time:
                    probe_time = time.monotonic() + PROBE_SECONDS
                    try:
                        is_same, revision = self.holds(revision, self.objects.facts(revision, with_count=False))
                    except LostPlace:
                        is_same, revision = True, int(self.etcd.status()["header"]["revision"])
                    if not is_same:
                        return

    def publish(self, changed: list[str]) -> None:
        if not self.is_complete():
            doubt: str | None = "incomplete"
        else:
            doubt = "no reflector" if not self.term() else "behind" if self.lag.keys else None
        if doubt:
            self.tell(doubt)
        self.held_deletes = {key for key in self.held_deletes.union(changed) if key not in self.objects.keys}
        if self.held_deletes and self.must_confirm and self.is_complete():
            revision = max(self.status.cursor, self.objects.cursor)
            absent = [self.objects.fact_of(key, revision) for key in self.held_deletes]
            self.must_confirm = not self.holds(revision, absent)[0]
        if not self.held_deletes or (self.is_complete() and not self.must_confirm):
            for key in sorted(self.held_deletes):
                self.on_change(key.removeprefix(self.objects.start), None)
            self.held_deletes, self.must_confirm = set(), False
        for key in changed:
            if key in self.objects.keys:
                self.on_change(key.removeprefix(self.objects.start), b64decode(self.objects.keys[key].get("value", "")))
        self.known_term = max(self.known_term, self.term())
        self.tell(doubt)
