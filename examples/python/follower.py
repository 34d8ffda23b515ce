"""Follows one kind as docs/protocol.md describes, for a client that cannot ask etcd for progress."""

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

from mirror import Fact, Json, Mirror, OtherHistory, ask, check, key_of, read, revision_of, watch

PROBE_SECONDS = 10
PROBES_PER_ADVANCE = 6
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
        self.lag_key = f"{home}status/behind/{kind}"
        # Empty if the etcd role does not cover that key.
        self.lag: list[Mirror] = []
        self.objects = Mirror(f"{home}{kind}/")
        # Why everything must be read, if it must.
        self.reload: str | None = "start"
        # The keys that have not been passed on, held deletes included.
        self.changed: set[str] = set()
        self.must_confirm = False
        self.known_term = 0
        self.doubt: str | None = ""

    def run(self) -> None:
        while True:
            try:
                while self.reload:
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
        old, lag = self.objects, [self.lag_key] if self.may_read(self.lag_key) else []
        status, new, *self.lag = read(self.etcd, [self.status.start, old.start, *lag])
        if self.reload != "lost" and status.keys != self.status.keys:
            return
        was_unseen = any(revision_of(kv) <= old.cursor and old.keys.get(key) != kv for key, kv in new.keys.items())
        if self.reload == "lost" and (was_unseen or new.cursor < old.cursor):
            raise OtherHistory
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

    def holds(self, facts: list[Fact]) -> tuple[bool, int]:
        try:
            return check(self.etcd, facts)
        except Etcd3Exception as error:
            if "future revision" in str(error.detail_text):
                raise OtherHistory from error
            if "compacted" in str(error.detail_text):
                raise LostPlace from error
            raise

    def reach(self, revision: int) -> bool:
        """Moves every cursor to `revision`, unless a change is still on its way."""
        mirrors = [self.status, self.objects, *self.lag]
        if not self.holds([fact for mirror in mirrors for fact in mirror.facts_of_quiet(revision)])[0]:
            return False
        for mirror in mirrors:
            mirror.cursor = max(mirror.cursor, revision)
        return True

    def read_markers_at_cursor(self) -> dict[str, Json]:
        [answer], _ = ask(self.etcd, [{**self.status.span(), "revision": self.status.cursor}])
        return {key_of(kv): kv for kv in answer.get("kvs", [])}

    def follow(self) -> None:
        """Returns when the watchers must be started again."""
        is_same, revision = self.holds(self.status.facts(0, with_count=True) + self.objects.facts(0, with_count=True))
        # A small store can be refilled at the very same revisions.
        markers = self.read_markers_at_cursor() if is_same else None
        if markers != self.status.keys:
            raise OtherHistory
        mirrors = [self.status, self.objects, *self.lag]
        has_caught_up, probes, test_time = False, 0, time.monotonic() + LULL_SECONDS
        with watch(self.etcd, mirrors) as replies:
            while True:
                with suppress(Empty):
                    reply = replies.get(timeout=LULL_SECONDS)
                    self.hear(mirrors[max(0, int(reply.get("watch_id", 0)))], reply)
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

    def hear(self, mirror: Mirror, reply: Json) -> None:
        if reply.get("compact_revision"):
            raise LostPlace
        if reply.get("canceled"):
            raise ConnectionError
        was_complete = self.is_complete()
        changed = mirror.apply(reply.get("events", []))
        if mirror is self.objects:
            self.changed.update(changed)
        # In these cases a marker that has yet to come may say that the deletes mean nothing.
        if (changed and not self.objects.keys) or (self.is_complete() and not was_complete):
            self.must_confirm = True

    def probe(self, last_revision: int, moves_cursors: bool) -> tuple[bool, int]:
        try:
            if moves_cursors and not self.reach(last_revision):
                return False, last_revision
            markers = self.status.facts(last_revision, with_count=True)
            return self.holds(markers + self.objects.facts(last_revision, with_count=False))
        except LostPlace:
            return True, int(self.etcd.status()["header"]["revision"])

    def publish(self) -> None:
        is_behind = any("lease" in kv for mirror in self.lag for kv in mirror.keys.values())
        doubt = "no reflector" if not self.term() else "behind" if is_behind else None
        doubt = doubt if self.is_complete() else "incomplete"
        if doubt:
            self.tell(doubt)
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
        self.tell(doubt)
