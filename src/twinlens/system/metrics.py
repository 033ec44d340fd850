"""Prometheus metrics. Each process counts its own, and a page labels them by replica."""

from collections.abc import Iterable, Mapping

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from twinlens.system.logs import as_service_error
from twinlens.wire.errors import ServiceError

CONTENT_TYPE = CONTENT_TYPE_LATEST
_registry = CollectorRegistry()
_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)

STAGE_SECONDS = Histogram(
    "twinlens_stage_seconds", "Time of one call in this replica", registry=_registry, buckets=_SECONDS
)
ITEMS = Counter("twinlens_items", "Items that this replica finished", ["kind"], registry=_registry)
ERRORS = Counter("twinlens_errors", "Failed items and requests", ["kind", "code"], registry=_registry)
QUEUE_DEPTH = Gauge("twinlens_queue_depth", "Items waiting in this replica", ["kind"], registry=_registry)
QUEUE_WAIT = Histogram(
    "twinlens_queue_wait_seconds", "Time that work waited", ["kind"], registry=_registry, buckets=_SECONDS
)
BATCH_SIZE = Histogram(
    "twinlens_batch_size", "Items in a batch on the device", ["kind"], registry=_registry, buckets=_SIZES
)
ADMITTED = Gauge(
    "twinlens_admitted_ratio", "Share of the in-flight limit in use", ["kind"], registry=_registry
)
READY_REPLICAS = Gauge("twinlens_ready_replicas", "Replicas that take work", ["of"], registry=_registry)
RETRIES = Counter("twinlens_retries", "Calls lost with a replica and sent again", ["of"], registry=_registry)
FORWARDED = Counter("twinlens_forwarded", "Calls sent straight on to encode", registry=_registry)


def as_request_error(raised: Exception, where: str) -> ServiceError:
    """What the caller may see of an error that fails its whole request, which is counted."""
    error = as_service_error(raised, where)
    ERRORS.labels("request", error.code).inc()
    return error


def watch_this_process() -> None:
    """For our own processes only: it changes the library's settings."""
    disable_created_metrics()
    ProcessCollector(registry=_registry)


def snapshot() -> bytes:
    return generate_latest(_registry)


class _Merged(Collector):
    def __init__(self, snapshots: Mapping[str, bytes]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._snapshots.items():
            source = {"stage": replica.partition("/")[0], "replica": replica}
            for family in text_string_to_metric_families(text.decode()):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [sample._replace(labels=source | sample.labels) for sample in family.samples]
        return merged.values()


def page(snapshots: Mapping[str, bytes]) -> bytes:
    """One exposition of several replicas' snapshots, keyed by names such as "encode/rep-0"."""
    registry = CollectorRegistry()
    registry.register(_Merged(snapshots))
    return generate_latest(registry)
