"""A real c10d store on loopback, for ranks that are simulated in one process."""

import time
from datetime import timedelta

from telemetry_callbacks._platform.ranks.stores import StoreSource, TorchStore


class LoopbackStore:
    def __init__(self):
        from torch.distributed import TCPStore

        self.server = TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
        self.source = StoreSource(self.connect, lambda: True)

    def connect(self):
        return TorchStore.cloned_from(self.server)

    def size(self):
        """Keys, and the bytes in their values."""
        keys = self.server.list_keys()
        return len(keys), sum(len(self.server.get(key)) for key in keys)


def eventually(condition, seconds=20):
    """Wait for `condition()` to give something true, and give that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return value
