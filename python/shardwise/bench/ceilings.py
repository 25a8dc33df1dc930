"""What the hardware can do at most."""

import statistics
from dataclasses import dataclass

from shardwise import _core
from shardwise.bench.offloading import Rates


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_second: float
    float32_operations_per_second: float | None  # Of the CPU.
    offloading: Rates | None = None


class Gauge:
    """A GPU is measured once, while it is empty. A CPU's rates drift, so it takes turns with the engines."""

    def __init__(self, devices: _core.DeviceOptions, threads: int) -> None:
        self._of_gpu = Ceilings(_core.measure_gpu_read_rate(devices), None) if devices.on_gpu else None
        self._bus = _core.measure_bus_rate(devices) if devices.on_gpu and devices.offload else None
        self._threads = threads
        self._reader: _core.ReadGauge | None = None  # It takes its memory after the engines have.
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> None:
        if self._of_gpu is None or self._bus:
            self._reader = self._reader or _core.ReadGauge(self._threads)
            self._samples.append((self._reader.measure(), _core.measure_arithmetic_rate(self._threads)))

    def take(self) -> Ceilings:
        """The medians of the samples since the last call."""
        samples, self._samples = self._samples, []
        if self._of_gpu and not self._bus:
            return self._of_gpu
        read, arithmetic = map(statistics.median, zip(*samples, strict=True))
        if self._of_gpu and self._bus:
            card = self._of_gpu.read_bytes_per_second
            return Ceilings(card, None, Rates(read, card, self._bus))
        return Ceilings(read, arithmetic)
