"""A Prometheus histogram that takes many values at once, and appears under several names.

The library's own takes one value at a time under a lock, which is too slow for every token.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram(Collector):
    """Counts values in buckets. It is used only on the event loop."""

    def __init__(
        self, labels_by_name: Mapping[str, dict[str, str]], text: str, bounds: Sequence[float]
    ) -> None:
        self._labels_by_name = labels_by_name
        self._text = text
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        self._created = time.time()

    def observe(self, values: Sequence[float]) -> None:
        """Counts each value in the first bucket whose bound it does not exceed."""
        for value in values:
            self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += max(0, sum(values))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = map(floatToGoString, self._bounds)
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        for name, labels in self._labels_by_name.items():
            family = HistogramMetricFamily(name, self._text, labels=list(labels))
            family.add_metric(list(labels.values()), buckets, self._sum)
            family.add_sample(f"{name}_created", labels, self._created)
            yield family
