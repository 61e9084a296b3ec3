"""The gRPC service from Python, for tests that ask too often to start a program each time."""

import grpc

from raw_session import message


class Control:
    def __init__(self, daemon):
        # A channel of its own, which does not back off after the daemon has been away.
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(daemon.address, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def call(self, method, response, **fields):
        call = self._channel.unary_unary(f"/commpool.v1.Allocator/{method}")
        request = message(f"{method}Request")(**fields).SerializeToString()
        return message(response).FromString(call(request, timeout=20, wait_for_ready=True))

    def list(self, things, **filters):
        method = f"List{things.title()}"
        return list(getattr(self.call(method, f"{method}Response", **filters), things))

    def watch(self):
        return self._channel.unary_stream("/commpool.v1.Allocator/WatchEvents")(b"", timeout=60)
