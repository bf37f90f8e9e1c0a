"""Scripted time, for exact accounting."""

from telemetry_callbacks._core.clock import Clock


class ScriptedClock(Clock):
    """Moves only when told to."""

    def __init__(self, age=0.0, epoch=1_700_000_000.0):
        self.ns = 10**12
        self.age = age
        self.epoch = epoch - self.ns / 1e9

    def now_ns(self):
        return self.ns

    def wall(self):
        return self.epoch + self.ns / 1e9

    def process_age(self):
        return self.age

    def processor_ns(self, native_id):
        return 0, 0

    def sleep(self, seconds):
        self.ns += round(seconds * 1e9)


class ScriptedDevice:
    """An asynchronous device: `launch` queues work and returns at once."""

    def __init__(self, clock):
        self.clock = clock
        self.idle_at = 0
        self.syncs = 0

    def launch(self, seconds):
        self.idle_at = max(self.idle_at, self.clock.ns) + round(seconds * 1e9)

    def mark(self):
        return ScriptedMarker(self, max(self.idle_at, self.clock.ns))

    def synchronize(self):
        self.mark().wait()


class ScriptedMarker:
    def __init__(self, device, ns):
        self.device, self.ns = device, ns

    def reached_ns(self):
        return self.ns if self.device.clock.ns >= self.ns else None

    def wait(self):
        self.device.syncs += 1
        self.device.clock.ns = max(self.device.clock.ns, self.ns)
