"""This tiny DNS agent prints each service's addresses as they change.

It needs only ksr's .proto files and etcd's gRPC stubs:

    pip install -r examples/python/requirements.txt
    mkdir generated && protoc -I proto --python_out generated proto/ksr/v1/*.proto
    PYTHONPATH=generated python examples/python/agent.py 127.0.0.1:2379
"""

import asyncio
import sys
from contextlib import suppress

from ksr.v1.service_pb2 import Service

from follower import Follower
from markers import decode

records: dict[str, list[str]] = {}


def change(key: str, value: bytes | None) -> None:
    if value is None:
        if records.pop(key, None) is not None:
            print(f"delete {key!r}", flush=True)
        return
    service = decode(value, Service())
    if service is None:
        print(f"cannot decode {key!r}", file=sys.stderr)
        return
    answer = [service.external_name] if service.external_name else list(service.cluster_ips)
    if records.get(key) != answer:
        records[key] = answer
        print(f"put {key!r} at {answer}", flush=True)


def freshness(staleness: str | None) -> None:
    print(f"stale: {staleness}" if staleness else "fresh", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not all(each.rpartition(":")[2].isdigit() for each in sys.argv[1:]):
        sys.exit("usage: agent.py HOST:PORT...")
    with suppress(KeyboardInterrupt):
        asyncio.run(Follower("/ksr/v1/default/", "services", change, freshness).run(sys.argv[1:]))
