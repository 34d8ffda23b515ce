"""Follows one kind, as docs/protocol.md describes."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from markers import Markers
from member import HEAD_START, Compacted, FutureRevision, Member, Stream, connect, first_of, key_range

# All times are in seconds.
RECENT = 5
CONFIRMS_FOR = 20
PROBE_AFTER = 19
BETWEEN_SEARCHES = 60
SLOT = 0.1
HURRIED_POLL_EVERY = 3
LATE_AFTER = 1
SPREAD_PER_KEY = 0.0005
LONGEST_REPLAY = 100_000


class Follower:
    """This holds the state that outlasts a connection."""

    def __init__(
        self,
        cluster_prefix: str,
        kind: str,
        on_change: Callable[[str, bytes | None], None],
        on_staleness: Callable[[str | None], None],
    ) -> None:
        self.new_markers = partial(Markers, cluster_prefix.encode(), kind.encode())
        self.on_change = on_change
        self.on_staleness = on_staleness
        self.staleness: str | None = ""
        # The state has every change that ksr had received by this Unix time.
        self.current_until = 0.0
        self.fastest_poll = math.inf
        self.lateness: asyncio.TimerHandle | None = None
        # The markers and the keys are those of this revision. Each key has the revision of its last put.
        self.revision = 0
        self.markers = self.new_markers()
        self.keys: dict[bytes, int] = {}
        self.held_deletes: set[bytes] = set()

    async def run(self, endpoints: list[str]) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            try:
                member = await connect(endpoints, self.markers.status, lambda: self.report("disconnected: no answer"))
                while True:
                    attempt = Attempt(self, member)
                    try:
                        await first_of(attempt.run(), member.fail_when_lost(), attempt.replace_when_slow(endpoints))
                    finally:
                        await member.channel.close()
                    member = attempt.replacement
            except Compacted:
                self.report("behind")
            except ConnectionError as error:
                self.report(f"disconnected: {error}")
            except FutureRevision:
                self.report("incomplete")
            failures = 0 if time.monotonic() > started + 10 else min(failures + 1, 5)
            await asyncio.sleep(0.03 * 2**failures * random.uniform(1, 2))

    def report(self, staleness: str | None, current_for: float = 0) -> None:
        if self.lateness:
            self.lateness.cancel()
        if staleness is None:
            self.lateness = asyncio.get_running_loop().call_later(current_for, self.report, "behind")
        if staleness != self.staleness:
            self.staleness = staleness
            self.on_staleness(staleness)

    def deliver(self, kvs: list[Any]) -> None:
        puts = sorted((kv for kv in kvs if kv.version), key=lambda kv: kv.mod_revision)
        for kv in kvs:
            if not kv.version and kv.key in self.keys:
                del self.keys[kv.key]
                self.held_deletes.add(kv.key)
        self.held_deletes -= {kv.key for kv in puts}
        changes: list[tuple[bytes, bytes | None]] = []
        if self.markers.is_complete():
            changes += [(key, None) for key in sorted(self.held_deletes)]
            self.held_deletes.clear()
        self.keys.update((kv.key, kv.mod_revision) for kv in puts)
        for key, value in changes + [(kv.key, kv.value) for kv in puts]:
            self.on_change(key.removeprefix(self.markers.objects).decode(errors="replace"), value)


class Attempt:
    """An attempt follows the keys on one connection."""

    def __init__(self, follower: Follower, member: Member) -> None:
        self.follower = follower
        self.member = self.replacement = member
        self.last_search = -math.inf
        # These describe the last poll.
        self.polled = follower.new_markers()
        self.polled_revision = 0
        self.sent = self.poll_due = self.hurried_poll_due = time.monotonic()
        self.crowd_wait = 0.0
        self.clock_offset = time.time() - time.monotonic()
        self.is_vouched = False
        # These describe the heartbeats since the first poll.
        self.heartbeats = 0
        self.heartbeat_revision = 0
        self.vouched = -math.inf

    async def run(self) -> None:
        await self.poll_and_wait()
        history = await self.check_history()
        await self.watch([] if history == "same" else await self.load(history))

    async def poll(self) -> None:
        sent = time.monotonic()
        answers, self.polled_revision = await self.member.ask([key_range(start) for start in self.polled.starts])
        self.polled = self.follower.new_markers()
        self.polled.apply(kv for answer in answers for kv in answer.kvs)
        self.sent = sent
        took = time.monotonic() - sent
        self.follower.fastest_poll = min(self.follower.fastest_poll, took)
        self.crowd_wait = random.uniform(0, min(4 * (took - self.follower.fastest_poll), 10))
        # On a slow member, the watch must get some time between the polls.
        self.poll_due = sent + max(random.uniform(15, 18), took + 1)
        self.hurried_poll_due = sent + max(HURRIED_POLL_EVERY, took + 1) + self.crowd_wait
        if not self.heartbeat_revision:
            self.heartbeat_revision = self.polled_revision
            if abs(time.time() - self.polled.last_heartbeat()[1]) < RECENT:
                self.vouched = time.monotonic()
        self.count_heartbeat()
        self.is_vouched = time.monotonic() - self.vouched <= RECENT

    async def poll_and_wait(self) -> None:
        await self.poll()
        await asyncio.sleep(self.crowd_wait)

    def next_poll(self, is_hurried: bool) -> float:
        due = min(self.poll_due, self.hurried_poll_due) if is_hurried else self.poll_due
        return due - (due + self.clock_offset) % SLOT

    def count_heartbeat(self) -> None:
        revision, until = self.polled.last_heartbeat()
        if revision > self.heartbeat_revision:
            self.heartbeats += bool(until) or not self.polled.is_complete()
            self.heartbeat_revision = revision
            self.vouched = time.monotonic() if until else -math.inf

    async def check_history(self) -> str:
        """Returns "empty", "same", "gap", "compacted" or "replaced"."""
        follower = self.follower
        if not follower.revision:
            return "empty"
        newest = max(follower.keys, key=follower.keys.__getitem__, default=follower.markers.objects)
        requests = [key_range(follower.markers.objects) | {"count_only": True}, {"key": newest, "keys_only": True}]
        try:
            answers, _ = await self.member.ask([*requests, key_range(follower.markers.status)], follower.revision)
        except Compacted:
            return "compacted"
        except FutureRevision:
            return "replaced"
        markers = follower.new_markers()
        markers.apply(answers[2].kvs)
        found = (answers[0].count, sum(kv.mod_revision for kv in answers[1].kvs), markers.is_complete(), markers.live())
        held = (
            len(follower.keys),
            follower.keys.get(newest, 0),
            follower.markers.is_complete(),
            follower.markers.live(),
        )
        if found != held:
            return "replaced"
        return "same" if self.polled_revision - follower.revision <= LONGEST_REPLAY else "gap"

    def may_read(self, history: str) -> bool:
        if history == "empty":
            return self.polled.is_complete()
        return history == "gap" or self.heartbeats >= 2

    async def load(self, history: str) -> list[Any]:
        """Waits until the store can be trusted, and returns its keys."""
        follower = self.follower
        must_spread = history != "empty"
        while must_spread or not self.may_read(history):
            follower.report("incomplete" if history in ("empty", "replaced") else self.polled.staleness() or "behind")
            async with Stream(self.member, self.polled.starts, self.polled_revision) as stream:
                while not self.may_read(history) and (left := self.next_poll(False) - time.monotonic()) > 0:
                    self.polled.apply((await stream.next(left))[0])
                    self.count_heartbeat()
            must_spread = not self.may_read(history)
            if not must_spread:
                await asyncio.sleep(random.uniform(0, min(SPREAD_PER_KEY * len(follower.keys), 30)))
            await self.poll_and_wait()
        kvs = await self.member.read(follower.markers.objects, self.polled_revision)
        follower.held_deletes |= follower.keys.keys()
        follower.keys = {}
        follower.revision = self.polled_revision
        follower.markers = follower.new_markers()
        follower.markers.apply(self.polled.kvs.values())
        return kvs

    async def watch(self, kvs: list[Any]) -> None:
        follower = self.follower
        markers = follower.markers
        expires = 0.0
        is_vouched = False
        self.poll_due -= random.uniform(0, max(self.poll_due - time.monotonic(), 0) / 2)
        async with Stream(self.member, [markers.objects, markers.status, markers.behind], follower.revision) as stream:
            while True:
                has_reached_poll = follower.revision >= self.polled_revision
                if has_reached_poll:
                    expires, is_vouched = self.sent + CONFIRMS_FOR, self.is_vouched
                if changed_markers := [kv for kv in kvs if not kv.key.startswith(markers.objects)]:
                    markers.apply(changed_markers)
                    earliest = time.monotonic() + random.uniform(0, HURRIED_POLL_EVERY)
                    self.hurried_poll_due = max(self.hurried_poll_due, earliest)
                staleness = markers.staleness() or ("behind" if time.monotonic() >= expires else None)
                staleness = staleness or (None if is_vouched else "no reflector")
                if staleness:
                    follower.report(staleness)
                follower.deliver([kv for kv in kvs if kv.key.startswith(markers.objects)])
                if has_reached_poll and markers.is_complete():
                    follower.current_until = self.polled.last_heartbeat()[1] or follower.current_until
                follower.report(staleness, expires - time.monotonic())
                kvs = await self.gather(stream, expires)

    async def gather(self, stream: Stream, expires: float) -> list[Any]:
        """Returns the changes up to a revision that all watchers have reached. It polls the member meanwhile."""
        follower = self.follower
        changes: dict[bytes, Any] = {}
        first_request = next_request = math.inf
        while True:
            now = time.monotonic()
            awaits_heartbeat = not self.is_vouched and follower.markers.staleness() is None
            next_poll = self.next_poll(awaits_heartbeat)
            if now >= next_poll:
                await self.poll()
                if not changes and follower.revision >= self.polled_revision:
                    return []
                continue
            if (changes or follower.revision < self.polled_revision) and (now >= next_request or now < first_request):
                stream.request_progress()
                first_request = min(first_request, now)
                next_request = now + min(max(now - first_request, 3 if stream.is_synced else 0.1), 3)
            kvs, reached = await stream.next(min(next_poll, next_request) - now)
            if reached:
                follower.revision = max(follower.revision, reached)
                return list(changes.values())
            if kvs and not changes and follower.staleness is None:
                follower.report(None, min(LATE_AFTER, expires - time.monotonic()))
            changes.update((kv.key, kv) for kv in kvs)

    async def replace_when_slow(self, endpoints: list[str]) -> None:
        """Returns once a new connection has answered sooner than this one."""
        probe = self.follower.markers.status

        async def look_elsewhere() -> None:
            await asyncio.sleep(HEAD_START)
            if time.monotonic() - self.member.confirmed >= PROBE_AFTER:
                self.follower.report("behind")
            elif time.monotonic() - self.member.last_prompt < BETWEEN_SEARCHES:
                return
            if self.last_search > self.member.last_prompt:
                await asyncio.sleep(self.last_search + BETWEEN_SEARCHES - time.monotonic())
            self.last_search = time.monotonic()
            while self.replacement is self.member:
                with suppress(ConnectionError):
                    self.replacement = await connect(endpoints, probe, lambda: None)
                    return
                await asyncio.sleep(5)

        async def ask() -> None:
            await self.member.ask([key_range(probe) | {"count_only": True}])

        while self.replacement is self.member:
            if (wait := self.member.confirmed + PROBE_AFTER - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await first_of(ask(), look_elsewhere())
