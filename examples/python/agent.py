"""This tiny DNS agent prints each service's addresses as they change.

It needs only ksr's .proto files and a stock etcd client:

    pip install -r examples/python/requirements.txt
    mkdir generated && protoc -I proto --python_out generated proto/ksr/v1/*.proto
    PYTHONPATH=generated python examples/python/agent.py 127.0.0.1:2379
"""

import sys

from etcd3gw.client import Etcd3Client
from google.protobuf.json_format import ParseError
from google.protobuf.message import DecodeError
from ksr.v1.service_pb2 import Service

from follower import Follower, decode

records: dict[str, list[str]] = {}


def change(key: str, value: bytes | None) -> None:
    if value is None:
        if records.pop(key, None) is not None:
            print(f"delete {key!r}", flush=True)
        return
    try:
        service = decode(value, Service())
    except (DecodeError, ParseError, UnicodeDecodeError):
        print(f"cannot decode {key!r}", file=sys.stderr)
        return
    answer = [service.external_name] if service.external_name else list(service.cluster_ips)
    if records.get(key) != answer:
        records[key] = answer
        print(f"put {key!r} at {answer}", flush=True)


def freshness(staleness: str | None) -> None:
    print(f"stale: {staleness}" if staleness else "fresh", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].rpartition(":")[2].isdigit():
        sys.exit("usage: agent.py HOST:PORT")
    host, _, port = sys.argv[1].rpartition(":")
    Follower(Etcd3Client(host, int(port), timeout=3), "/ksr/v1/default/", "services", change, freshness).run()
