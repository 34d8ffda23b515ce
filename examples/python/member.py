"""Talks to one etcd member on one gRPC connection, through the stubs that come with aetcd."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpc
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

REQUIRE_LEADER = (("hasleader", "true"),)
# Without the first option, gRPC would let two channels to one address share a connection.
OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]
PAGE_KEYS = 2000
# A read that takes fewer seconds than this is prompt.
HEAD_START = 2
ALL_WATCHERS = -1
T = TypeVar("T")


class Compacted(Exception):
    """etcd no longer has the revision."""


class FutureRevision(Exception):
    """etcd has not reached the revision."""


def key_range(start: bytes) -> dict[str, Any]:
    """Returns the fields of a request for a prefix, if `start` ends with "/", and otherwise for one key."""
    return {"key": start, "range_end": start[:-1] + b"0" if start.endswith(b"/") else start + b"\0"}


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Returns the outcome of the coroutine that ends first, and cancels the others."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Member:
    def __init__(self, endpoint: str) -> None:
        self.channel = grpc.aio.insecure_channel(endpoint, OPTIONS)
        self.kv = rpc_pb2_grpc.KVStub(self.channel)
        # The member has answered a linearizable read that was sent at this time.
        self.confirmed = self.last_prompt = time.monotonic()

    async def ask(self, requests: list[dict[str, Any]], revision: int = 0) -> tuple[list[Any], int]:
        """Answers range requests in one linearizable transaction. Returns the answers and the revision."""
        ranges = [rpc_pb2.RequestOp(request_range=rpc_pb2.RangeRequest(**each, revision=revision)) for each in requests]
        while True:
            try:
                sent = time.monotonic()
                reply = await self.kv.Txn(rpc_pb2.TxnRequest(success=ranges), metadata=REQUIRE_LEADER)
                self.confirmed = sent
                if time.monotonic() - sent < HEAD_START:
                    self.last_prompt = sent
                return [each.response_range for each in reply.responses], revision or reply.header.revision
            except grpc.aio.AioRpcError as error:
                details = error.details() or ""
                if "compacted" in details:
                    raise Compacted from error
                if "future revision" in details:
                    raise FutureRevision from error
                if "request timed out" not in details:
                    raise ConnectionError(details) from error

    async def read(self, prefix: bytes, revision: int) -> list[Any]:
        request = {**key_range(prefix), "limit": PAGE_KEYS}
        kvs: list[Any] = []
        while True:
            [page], _ = await self.ask([request], revision)
            kvs += page.kvs
            if not page.more:
                return kvs
            request["key"] = kvs[-1].key + b"\0"

    async def fail_when_lost(self) -> None:
        """gRPC would reconnect by itself, and the address may then lead to another store."""
        await self.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        raise ConnectionError("the connection was lost")


async def connect(endpoints: list[str], probe: bytes, when_slow: Callable[[], None]) -> Member:
    """Returns the first member that answers a linearizable read. It adds attempts while the earlier ones are silent."""
    attempts: dict[asyncio.Task[Any], Member] = {}
    try:
        for round_number in range(10):
            for member in map(Member, endpoints):
                attempts[asyncio.create_task(member.ask([key_range(probe) | {"count_only": True}]))] = member
            patience = min(5 * 2**round_number, 30) * random.uniform(1, 2)
            while done := (await asyncio.wait(attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
                task = done.pop()
                member = attempts.pop(task)
                if task.exception() is None:
                    return member
                await member.channel.close()
                if not attempts:
                    task.result()
            when_slow()
        raise ConnectionError("no member answers")
    finally:
        for task, member in attempts.items():
            task.cancel()
            await member.channel.close()
        await asyncio.gather(*attempts, return_exceptions=True)


class Stream:
    """A stream has a watcher for each key range. Use it in `async with`."""

    def __init__(self, member: Member, starts: list[bytes], revision: int) -> None:
        self.call = rpc_pb2_grpc.WatchStub(member.channel).Watch(metadata=REQUIRE_LEADER)
        self.requests: asyncio.Queue[Any] = asyncio.Queue()
        self.unconfirmed = len(starts)
        self.is_synced = False
        for start in starts:
            create = rpc_pb2.WatchCreateRequest(**key_range(start), start_revision=revision + 1)
            self.requests.put_nowait(rpc_pb2.WatchRequest(create_request=create))
        self.writing = asyncio.create_task(self.write_requests())
        # Cancelling a read would end the stream, so a read that has timed out is kept for the next call.
        self.reading = asyncio.ensure_future(self.call.read())

    async def write_requests(self) -> None:
        while True:
            await self.call.write(await self.requests.get())

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.call.cancel()
        self.writing.cancel()
        await asyncio.gather(self.reading, self.writing, return_exceptions=True)

    def request_progress(self) -> None:
        self.requests.put_nowait(rpc_pb2.WatchRequest(progress_request=rpc_pb2.WatchProgressRequest()))

    async def next(self, timeout: float) -> tuple[list[Any], int]:
        """Returns the keys that one watcher reports, or the revision that all watchers have reached, or neither."""
        if not (await asyncio.wait([self.reading], timeout=max(timeout, 0)))[0]:
            return [], 0
        if self.reading.cancelled() or self.reading.exception() or self.reading.result() is grpc.aio.EOF:
            raise ConnectionError("the watch has ended")
        reply = self.reading.result()
        self.reading = asyncio.ensure_future(self.call.read())
        if reply.compact_revision:
            raise Compacted
        if reply.canceled:
            raise ConnectionError(reply.cancel_reason)
        self.unconfirmed -= reply.created
        is_progress = reply.watch_id == ALL_WATCHERS and not self.unconfirmed
        self.is_synced |= is_progress
        return [event.kv for event in reply.events], reply.header.revision if is_progress else 0
