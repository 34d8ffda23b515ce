"""A tiny DNS agent: prints each service's addresses as they change.

It needs only ksr's .proto files and a stock etcd client:

    pip install -r examples/python/requirements.txt
    mkdir generated && protoc -I proto --python_out generated proto/ksr/v1/*.proto
    PYTHONPATH=generated python examples/python/agent.py 127.0.0.1:2379
"""

import sys
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception, WatchTimedOut
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from ksr.v1.service_pb2 import Service

SERVICES = "/ksr/v1/default/services/"
STATUS = "/ksr/v1/default/status/services/"
# Markers and a broken watch are noticed within this long.
RECHECK_SECONDS = 2


@dataclass
class Reading:
    revision: int
    markers: dict[str, bytes]
    values: dict[str, bytes]


def read(etcd: Etcd3Client) -> Reading:
    """One transaction, so that the markers speak of exactly these values."""
    prefixes = [STATUS, SERVICES]
    # "0" is the character after "/".
    ranges = [{"key": encode(prefix), "range_end": encode(prefix[:-1] + "0")} for prefix in prefixes]
    reply = etcd.transaction({"success": [{"request_range": each} for each in ranges]})
    markers, values = (
        {
            b64decode(kv["key"]).decode(errors="replace").removeprefix(prefix): b64decode(kv.get("value", ""))
            for kv in response["response_range"].get("kvs", [])
        }
        for prefix, response in zip(prefixes, reply["responses"], strict=True)
    )
    return Reading(int(reply["header"]["revision"]), markers, values)


def encode(text: str) -> str:
    return b64encode(text.encode()).decode()


def addresses(value: bytes) -> list[str]:
    service = json_format.Parse(value, Service(), True) if value.startswith(b"{") else Service.FromString(value)
    return [service.external_name] if service.external_name else list(service.cluster_ips)


def apply(records: dict[str, list[str]], reading: Reading) -> None:
    # Without the marker, a missing key says nothing about its service.
    if "complete" in reading.markers:
        for key in sorted(records.keys() - reading.values.keys()):
            del records[key]
            print(f"delete {key!r}", flush=True)
    for key, value in reading.values.items():
        try:
            answer = addresses(value)
        except (DecodeError, json_format.ParseError, UnicodeDecodeError):
            print(f"cannot decode {key!r}", file=sys.stderr)
            continue
        if records.get(key) != answer:
            records[key] = answer
            print(f"put {key!r} at {answer}", flush=True)


def follow(etcd: Etcd3Client) -> None:
    records: dict[str, list[str]] = {}
    was_fresh = None
    while True:
        try:
            reading = read(etcd)
            apply(records, reading)
            fresh = "live" in reading.markers
            if fresh != was_fresh:
                print("fresh" if fresh else "stale", flush=True)
            was_fresh = fresh
            with suppress(WatchTimedOut):
                etcd.watch_prefix_once(SERVICES, timeout=RECHECK_SECONDS, start_revision=reading.revision + 1)
        # The client passes on some of its HTTP library's errors, which are OSErrors.
        except (Etcd3Exception, OSError):
            if was_fresh is not False:
                print("stale", flush=True)
            was_fresh = False
            time.sleep(1)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].rpartition(":")[2].isdigit():
        sys.exit("usage: agent.py HOST:PORT")
    host, _, port = sys.argv[1].rpartition(":")
    follow(Etcd3Client(host, int(port), timeout=5))
