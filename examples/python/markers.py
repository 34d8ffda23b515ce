"""Interprets the keys under `status/`, with which ksr says how far one kind's keys can be trusted."""

from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from ksr.v1.status_pb2 import Complete, Heartbeat

M = TypeVar("M", bound=Message)


def decode(value: bytes, message: M) -> M | None:
    """Decodes a value in either encoding, or returns None."""
    try:
        if value.startswith(b"{"):
            return json_format.Parse(value, message, ignore_unknown_fields=True)
        message.ParseFromString(value)
    except (DecodeError, json_format.ParseError, UnicodeDecodeError):
        return None
    return message


class Markers:
    def __init__(self, cluster_prefix: bytes, kind: bytes) -> None:
        self.objects = cluster_prefix + kind + b"/"
        self.status = cluster_prefix + b"status/" + kind + b"/"
        self.behind = cluster_prefix + b"status/behind/" + kind
        self.heartbeat = cluster_prefix + b"status/heartbeat/" + kind
        self.starts = [self.status, self.behind, self.heartbeat]
        self.kvs: dict[bytes, Any] = {}

    def apply(self, kvs: Iterable[Any]) -> None:
        for kv in kvs:
            # A delete has version 0. Only `complete` counts without a lease.
            if kv.version and (kv.lease or kv.key == self.status + b"complete"):
                self.kvs[kv.key] = kv
            else:
                self.kvs.pop(kv.key, None)

    def is_complete(self) -> bool:
        kv = self.kvs.get(self.status + b"complete")
        return kv is not None and self.objects.startswith((decode(kv.value, Complete()) or Complete()).prefix.encode())

    def live(self) -> Any:
        return self.kvs.get(self.status + b"live")

    def last_heartbeat(self) -> tuple[int, float]:
        """Returns the heartbeat's revision and the time that it vouches for, in Unix seconds. Either can be 0."""
        kv = self.kvs.get(self.heartbeat)
        if kv is None:
            return 0, 0
        return kv.mod_revision, max((decode(kv.value, Heartbeat()) or Heartbeat()).current_until_unix_ms, 0) / 1000

    def staleness(self) -> str | None:
        if not self.is_complete():
            return "incomplete"
        if self.live() is None:
            return "no reflector"
        return "behind" if self.behind in self.kvs else None
