"""Prometheus metrics. Labels hold codes and rule ids, never text that the sandbox chose.

Counting is plain arithmetic on the event loop's thread; prometheus-client only renders a scrape.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Metric

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

type Reading = Callable[[], Mapping[tuple[str, ...], float]]


class Metrics:
    def __init__(self) -> None:
        self._requests: dict[tuple[str, ...], int] = defaultdict(int)
        self._latencies = [0] * (len(_BUCKETS) + 1)
        self._seconds = 0.0
        self._request_bytes = self._response_bytes = 0
        self._reloads: dict[tuple[str, ...], int] = {("ok",): 0, ("failed",): 0}
        self._mints: dict[tuple[str, ...], int] = defaultdict(int)
        self._gauges: list[tuple[str, str, list[str], Reading]] = []
        self._counters: list[tuple[str, str, list[str], Reading]] = []

    def request(self, code: str, rule: str, seconds: float, request_bytes: int, response_bytes: int) -> None:
        self._requests["deny" if code else "allow", code, rule] += 1
        self._latencies[bisect_left(_BUCKETS, seconds)] += 1
        self._seconds += seconds
        self._request_bytes += request_bytes
        self._response_bytes += response_bytes

    def reload(self, ok: bool) -> None:
        self._reloads["ok" if ok else "failed",] += 1

    def mint(self, credential: str, ok: bool) -> None:
        self._mints[credential, "ok" if ok else "failed"] += 1

    def gauge(self, name: str, description: str, labels: list[str], read: Reading) -> None:
        self._gauges.append((name, description, labels, read))

    def credentials(self, available: Callable[[], Mapping[str, bool]]) -> None:
        self.gauge(
            "credential_available",
            "0 while a credential's source fails.",
            ["credential"],
            lambda: {(name,): works for name, works in available().items()},
        )

    def counter(self, name: str, description: str, labels: list[str], read: Reading) -> None:
        self._counters.append((name, description, labels, read))

    def _bytes(self) -> dict[tuple[str, ...], float]:
        return {("request",): self._request_bytes, ("response",): self._response_bytes}

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> "Iterator[Metric]":
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        counters: list[tuple[str, str, list[str], Reading]] = [
            ("requests", "Requests finished.", ["decision", "code", "rule"], self._requests.copy),
            ("bytes", "Body bytes from the sandbox and to it.", ["direction"], self._bytes),
            ("policy_reloads", "Attempts to reload the policy.", ["result"], self._reloads.copy),
            ("tokens_minted", "Attempts to mint a token.", ["credential", "result"], self._mints.copy),
            *self._counters,
        ]
        for kind, rows in ((CounterMetricFamily, counters), (GaugeMetricFamily, self._gauges)):
            for name, description, labels, read in rows:
                family = kind(f"egress_broker_{name}", description, labels=labels)
                for values, number in read().items():
                    family.add_metric(values, number)
                yield family
        yield HistogramMetricFamily(
            "egress_broker_request_duration_seconds",
            "Time from a request's head to the end of its response.",
            buckets=list(zip([*map(str, _BUCKETS), "+Inf"], accumulate(self._latencies), strict=True)),
            sum_value=self._seconds,
        )
