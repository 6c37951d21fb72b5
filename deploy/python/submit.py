"""Submits a ticket to a lane and waits for it: submit.py REPOSITORY LANE TITLE [LANES_FILE]

It reads GANTRY_URL, GANTRY_TOKEN and, for a private authority, GANTRY_CA. First generate the client:

    pip install -r deploy/python/requirements.txt
    python -m grpc_tools.protoc -I proto --python_out=. --pyi_out=. --grpc_python_out=. \
        gantry/v1/operator.proto gantry/v1/usage.proto
    PYTHONPATH=. python deploy/python/submit.py acme/shop fix 'Fix the date parser'
"""

import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import grpc
from gantry.v1 import operator_pb2 as pb
from gantry.v1.operator_pb2_grpc import OperatorStub

TRIES = 10


def connect() -> OperatorStub:
    authority = os.environ.get("GANTRY_CA")
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(Path(authority).read_bytes() if authority else None),
        grpc.access_token_call_credentials(os.environ["GANTRY_TOKEN"]),
    )
    first = os.environ["GANTRY_URL"].split(",")[0]
    return OperatorStub(grpc.secure_channel(first.removeprefix("https://"), credentials))


def patiently(call: Callable[[], pb.Item]) -> pb.Item:
    """Rides out a coordinator's restart."""
    for _ in range(TRIES - 1):
        try:
            return call()
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            time.sleep(2)
    return call()


def wait(operator: OperatorStub, item: pb.Item) -> pb.Item:
    for update in operator.Watch(pb.WatchRequest(id=item.id, until=pb.UNTIL_PROPOSED)):
        if update.HasField("item"):
            item = update.item
    return item


def main(repository: str, lane: str, title: str, lanes_file: str | None = None) -> int:
    operator = connect()
    request = pb.SubmitRequest(
        # The key makes a repeated call return the first one's item.
        idempotency_key=str(uuid.uuid4()),
        repository=repository,
        lane=lane,
        lanes_yaml=Path(lanes_file).read_text(encoding="utf-8") if lanes_file else "",
        text=pb.SubmitRequest.Text(title=title),
    )
    submitted = patiently(lambda: operator.Submit(request))
    item = patiently(lambda: wait(operator, submitted))
    print(pb.State.Name(item.state), item.pull_request or item.branch or item.reason)
    return 0 if item.commit else 1


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    try:
        sys.exit(main(*sys.argv[1:]))
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
