"""Runs thousands of ranks against one store, in one thread, and counts what they ask of it.

A rank that has to wait is unwound. Later it is run again from its start, with its earlier calls
answered from a log, so only new calls reach the store. A wait runs out when no rank can move.
"""

import collections


class _Suspended(BaseException):
    pass


class Store:
    """The keys, and a count of the operations and of the bytes of their keys and values."""

    def __init__(self):
        self.keys = {}
        self.operations = 0
        self.bytes = 0
        self.written = []

    def set(self, key, value):
        self.keys[key] = bytearray(value.encode() if isinstance(value, str) else value)
        self.written.append(key)

    def get(self, key):
        return bytes(self.keys[key])

    def append(self, key, value):
        self.keys.setdefault(key, bytearray()).extend(value)

    def add(self, key, amount):
        total = int(self.keys.get(key, 0)) + amount
        self.set(key, str(total))
        return total

    def compare_set(self, key, expected, value):
        if self.keys.get(key, b"") == expected.encode():
            self.set(key, value)
        return self.get(key)

    def delete_key(self, key):
        return self.keys.pop(key, None) is not None

    def count(self, *words):
        self.operations += 1
        self.bytes += sum(len(word) if isinstance(word, str | bytes) else 8 for word in words)


class _Client:
    def __init__(self, store, lifetime):
        self.store = store
        self.lifetime = lifetime
        self.log = []
        self.position = 0
        self.awaited = None

    def _call(self, operation):
        if self.position == len(self.log):
            if self.position == self.lifetime:
                self.awaited = None
                raise _Suspended
            self.log.append(operation())
        self.position += 1
        return self.log[self.position - 1]

    def __getattr__(self, name):
        def operation(arguments):
            result = getattr(self.store, name)(*arguments)
            self.store.count(*arguments, result)
            return result

        return lambda *arguments: self._call(lambda: operation(arguments))

    def wait(self, keys, timeout):
        (key,) = keys

        def suspend():
            self.store.count(key)
            if key in self.store.keys:
                return True
            self.awaited = key
            raise _Suspended

        if not self._call(suspend):
            raise RuntimeError("wait timeout")


def simulate(store, ranks, program, lifetimes=None, killed_when_stuck=False):
    """Starts `program(store, rank)` on each of `ranks` in turn. Returns the results, by rank.

    A rank in `lifetimes` dies after that many operations. With `killed_when_stuck`, ranks die
    where their waits would run out, as under a launcher that has seen one of them fail.
    """
    clients = {rank: _Client(store, (lifetimes or {}).get(rank)) for rank in ranks}
    ready, waiting, results = collections.deque(ranks), {}, {}

    def wake(key, in_time):
        for rank in waiting.pop(key, ()):
            clients[rank].log.append(in_time)
            ready.append(rank)

    while ready or (waiting and not killed_when_stuck):
        if not ready:  # All at once, which is the worst case for the store.
            wake(next(iter(waiting)), in_time=False)
        rank = ready.popleft()
        client = clients[rank]
        client.position = 0
        try:
            results[rank] = program(client, rank)
        except _Suspended:
            if client.awaited:
                waiting.setdefault(client.awaited, []).append(rank)
        while store.written:
            wake(store.written.pop(), in_time=True)
    return results
