"""Runs in a sandbox, with grpcio. It is told of no proxy and no certificate. Prints what it saw, as JSON."""

import json
import os
import queue
import sys

import grpc

KEY = [("authorization", f"Bearer {os.environ['API_KEY']}")]
LARGE = 3 * 2**20
# With the probe, grpcio widens its own windows as it sees fit, and then takes in a stream that nobody reads.
OPTIONS = [("grpc.http2.bdp_probe", 0)]


def failure(call):
    try:
        call()
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
    return None


def conversation(channel, metadata):
    """Each message is sent only once the one before has been answered."""
    outbox = queue.Queue()
    answers = channel.stream_stream("/t/Echo")(iter(outbox.get, None), metadata=metadata)

    def say(message):
        outbox.put(message)
        return next(answers)

    return say, answers


def kinds(channel):
    say, answers = conversation(channel, KEY)
    # This one is never read, and must not hold up the others.
    stalled = channel.unary_stream("/t/Endless")(b"", metadata=KEY)
    large = os.urandom(LARGE)
    seen = {
        "two_way": [say(word.encode()).decode() for word in ("one", "", "three")],
        "large": say(large) == large,
        "uploaded": int(channel.stream_unary("/t/Count")(iter([bytes(100_000)] * 30), metadata=KEY)),
        "downloaded": [each.decode() for each in channel.unary_stream("/t/Numbers")(b"3", metadata=KEY)],
        "zipped": channel.unary_unary("/t/Zipped")(b"plain " * 100, metadata=KEY).decode(),
        "missing": failure(lambda: channel.unary_unary("/t/Missing")(b""))[0],
    }
    calls = [channel.unary_unary("/t/Same").future(b"%d" % n, metadata=KEY) for n in range(30)]
    seen["at_once"] = [int(call.result()) for call in calls]
    answers.cancel()
    stalled.cancel()
    return seen


def echoes(channel):
    message, call = channel.unary_unary("/t/Reveal").with_call(b"", metadata=KEY)
    return {
        "message": message.decode(),
        "head": dict(call.initial_metadata())["echo"],
        "trailer": dict(call.trailing_metadata())["echo"],
        "binary": dict(call.trailing_metadata())["echo-bin"].decode(),
        "status": failure(lambda: channel.unary_unary("/t/Refuse")(b"", metadata=KEY)),
        "zipped": failure(lambda: channel.unary_unary("/t/Zipped")(b"", metadata=KEY)),
    }


def story(channel):
    return {"kinds": kinds(channel), "echoes": echoes(channel)}


def denied(channel):
    return failure(lambda: channel.unary_unary("/t/Same")(b"", metadata=KEY))


def revocation(channel):
    (say, answers), (say_without, _) = conversation(channel, KEY), conversation(channel, [])
    say(b"")
    say_without(b"")
    print("ready", file=sys.stderr, flush=True)
    return [failure(lambda: next(answers)), say_without(b"still here").decode()]


def shutdown(channel):
    say, answers = conversation(channel, KEY)
    say(b"")
    channel.unary_unary("/t/Stop")(b"")
    # Once the server's GOAWAY has come through, new calls fail and this one goes on.
    while not denied(channel):
        pass
    last = say(b"last").decode()
    answers.cancel()
    return last


if __name__ == "__main__":
    scenario, scheme, authority = sys.argv[1], *sys.argv[2].split("://")
    secure = scheme == "https"
    channel = (
        grpc.secure_channel(authority, grpc.ssl_channel_credentials(), OPTIONS)
        if secure
        else grpc.insecure_channel(authority, OPTIONS)
    )
    print(json.dumps(globals()[scenario](channel)), flush=True)
    # The threads that wait to send would keep it from ending.
    os._exit(0)
