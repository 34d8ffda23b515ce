"""Follows one kind through etcd's JSON gateway, where a client cannot send progress requests.

This module implements only a part of docs/protocol.md. The section "What the Python example leaves out" lists the rest.
"""

import random
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import TypeVar

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from google.protobuf import json_format
from google.protobuf.message import Message
from ksr.v1.status_pb2 import Live

from mirror import Fact, Json, Mirror, StoreReplaced, ask, check, key_of, read, revision_of, watch

PROBE_SECONDS = 10
PROBES_PER_ADVANCE = 6
QUIET_SECONDS = 0.25
TRUST_TIMEOUT_SECONDS = 60
M = TypeVar("M", bound=Message)


class MissedUpdates(Exception):
    """etcd has compacted changes that the follower has not received."""


def decode(value: bytes, message: M) -> M:
    if value.startswith(b"{"):
        return json_format.Parse(value, message, ignore_unknown_fields=True)
    message.ParseFromString(value)
    return message


class Follower:
    def __init__(
        self,
        etcd: Etcd3Client,
        cluster_prefix: str,
        kind: str,
        on_change: Callable[[str, bytes | None], None],
        on_staleness: Callable[[str | None], None],
    ) -> None:
        self.etcd = etcd
        self.on_change = on_change
        self.on_staleness = on_staleness
        self.status = Mirror(f"{cluster_prefix}status/{kind}/")
        self.lag_key = f"{cluster_prefix}status/behind/{kind}"
        # This list holds the mirror of lag_key, or is empty if the etcd role does not cover that key.
        self.lag: list[Mirror] = []
        self.objects = Mirror(f"{cluster_prefix}{kind}/")
        # This says why all keys must be read: "start", "compacted" or "replaced". It is None if no read is needed.
        self.reload: str | None = "start"
        # The changes to these keys have not been delivered yet. That includes the deletes that are held back.
        self.changed: set[str] = set()
        self.must_confirm = False
        self.known_term = 0
        self.staleness: str | None = ""

    def run(self) -> None:
        while True:
            try:
                while self.reload:
                    self.load()
                self.follow()
            except StoreReplaced:
                self.reload = "replaced" if self.objects.cursor else "start"
            except MissedUpdates:
                self.reload = self.reload or "compacted"
            # etcd3gw lets some of its HTTP library's errors through, and those are OSErrors.
            except (Etcd3Exception, OSError):
                self.report("disconnected")
                time.sleep(random.uniform(0.2, 2))

    def report(self, staleness: str | None) -> None:
        if staleness != self.staleness:
            self.staleness = staleness
            self.on_staleness(staleness)

    def is_complete(self) -> bool:
        return self.status.start + "complete" in self.status.keys

    def term(self) -> int:
        """Returns when the live reflector's term began, or 0 if no reflector is live."""
        live = self.status.keys.get(self.status.start + "live", {})
        return decode(b64decode(live.get("value", "")), Live()).since_unix_ms if "lease" in live else 0

    def load(self) -> None:
        has_waited = self.wait_until_readable()
        if has_waited or self.reload != "start":
            self.report("incomplete" if self.reload != "compacted" else "behind")
            time.sleep(random.uniform(0, min(2 + len(self.objects.keys) / 1000, 30)))
        old, lag = self.objects, [self.lag_key] if self.may_read(self.lag_key) else []
        status, new, *self.lag = read(self.etcd, [self.status.start, old.start, *lag])
        if self.reload != "compacted" and status.keys != self.status.keys:
            return
        was_unseen = any(revision_of(kv) <= old.cursor and old.keys.get(key) != kv for key, kv in new.keys.items())
        if self.reload == "compacted" and (was_unseen or new.cursor < old.cursor):
            raise StoreReplaced
        self.status, self.objects, self.reload, self.must_confirm = status, new, None, False
        self.changed |= {*old.keys, *new.keys}
        self.publish()

    def may_read(self, key: str) -> bool:
        try:
            read(self.etcd, [key])
        except Etcd3Exception as error:
            if "permission denied" not in str(error.detail_text):
                raise
            return False
        return True

    def wait_until_readable(self) -> bool:
        """Watches the markers until the store may be read. Returns whether any waiting was needed."""
        [self.status] = read(self.etcd, [self.status.start])
        steady_since, was_seen_writing = time.monotonic(), False

        def is_readable() -> bool:
            if self.reload != "replaced":
                return self.reload == "compacted" or self.is_complete()
            if time.monotonic() > steady_since + TRUST_TIMEOUT_SECONDS:
                return self.term() > 0 or not self.is_complete()
            return self.is_complete() and (was_seen_writing or self.term() > self.known_term)

        if is_readable():
            return False
        self.report("incomplete")
        with watch(self.etcd, [self.status]) as replies:
            while not is_readable():
                try:
                    reply = replies.get(timeout=PROBE_SECONDS)
                except Empty:
                    self.etcd.status()
                    continue
                if reply.get("canceled"):
                    raise ConnectionError
                for key in self.status.apply(reply.get("events", [])):
                    steady_since, was_seen_writing = time.monotonic(), was_seen_writing or key in self.status.keys
        return True

    def holds(self, facts: list[Fact]) -> tuple[bool, int]:
        try:
            return check(self.etcd, facts)
        except Etcd3Exception as error:
            if "future revision" in str(error.detail_text):
                raise StoreReplaced from error
            if "compacted" in str(error.detail_text):
                raise MissedUpdates from error
            raise

    def reach(self, revision: int) -> bool:
        """Advances every cursor to `revision`, unless a change is still on its way. Returns whether it did."""
        mirrors = [self.status, self.objects, *self.lag]
        if not self.holds([fact for mirror in mirrors for fact in mirror.facts_of_quiet(revision)])[0]:
            return False
        for mirror in mirrors:
            mirror.cursor = max(mirror.cursor, revision)
        return True

    def read_markers_at_cursor(self) -> dict[str, Json]:
        [answer], _ = ask(self.etcd, [{**self.status.key_range(), "revision": self.status.cursor}])
        return {key_of(kv): kv for kv in answer.get("kvs", [])}

    def follow(self) -> None:
        """Watches the keys and delivers their changes. Returns when the watchers must be started again."""
        is_same, revision = self.holds(self.status.facts(0, with_count=True) + self.objects.facts(0, with_count=True))
        # A small store can be refilled at exactly the same revisions, so compare the markers' values too.
        markers = self.read_markers_at_cursor() if is_same else None
        if markers != self.status.keys:
            raise StoreReplaced
        mirrors = [self.status, self.objects, *self.lag]
        has_caught_up, probes, test_time = False, 0, time.monotonic() + QUIET_SECONDS
        with watch(self.etcd, mirrors) as replies:
            while True:
                with suppress(Empty):
                    reply = replies.get(timeout=QUIET_SECONDS)
                    self.receive(mirrors[max(0, int(reply.get("watch_id", 0)))], reply)
                if time.monotonic() > test_time:
                    if has_caught_up:
                        probes += 1
                        is_same, revision = self.probe(revision, moves_cursors=probes % PROBES_PER_ADVANCE == 0)
                        if not is_same:
                            return
                    else:
                        has_caught_up = self.must_confirm = self.reach(revision)
                    test_time = time.monotonic() + (PROBE_SECONDS if has_caught_up else 1)
                if has_caught_up:
                    self.publish()

    def receive(self, mirror: Mirror, reply: Json) -> None:
        if reply.get("compact_revision"):
            raise MissedUpdates
        if reply.get("canceled"):
            raise ConnectionError
        was_complete = self.is_complete()
        changed = mirror.apply(reply.get("events", []))
        if mirror is self.objects:
            self.changed.update(changed)
        # An emptied key range may be a wipe whose marker events have not arrived yet, and `complete` may arrive
        # before the puts that it covers. So the deletes must be confirmed first.
        if (changed and not self.objects.keys) or (self.is_complete() and not was_complete):
            self.must_confirm = True

    def probe(self, last_revision: int, moves_cursors: bool) -> tuple[bool, int]:
        try:
            if moves_cursors and not self.reach(last_revision):
                return False, last_revision
            markers = self.status.facts(last_revision, with_count=True)
            return self.holds(markers + self.objects.facts(last_revision, with_count=False))
        except MissedUpdates:
            return True, int(self.etcd.status()["header"]["revision"])

    def publish(self) -> None:
        is_behind = any("lease" in kv for mirror in self.lag for kv in mirror.keys.values())
        staleness = "no reflector" if not self.term() else "behind" if is_behind else None
        staleness = staleness if self.is_complete() else "incomplete"
        if staleness:
            self.report(staleness)
        deleted = {key for key in self.changed if key not in self.objects.keys}
        if deleted and self.must_confirm and self.is_complete():
            revision = max(self.status.cursor, self.objects.cursor)
            absent = [self.objects.fact_of(key, revision) for key in deleted]
            self.must_confirm = not self.holds(self.status.facts(revision, with_count=True) + absent)[0]
        held = deleted if self.must_confirm or not self.is_complete() else set()
        for key in sorted(self.changed - held, key=lambda key: revision_of(self.objects.keys.get(key, {}))):
            kv = self.objects.keys.get(key)
            self.on_change(key.removeprefix(self.objects.start), b64decode(kv.get("value", "")) if kv else None)
        self.changed, self.must_confirm = held, self.must_confirm and bool(held)
        self.known_term = max(self.known_term, self.term())
        self.report(staleness)
