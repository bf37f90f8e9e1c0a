"""What the three Google sinks share: a batch becomes requests once, and a retry sends only what is left."""

from __future__ import annotations

import abc
import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from .._interop import google_client
from ._base import PartlyDropped, Record, RetryableError, SetupError, Sink


class Request(NamedTuple):
    """One call to a Google service, with the indexes of the records that it carries."""

    send: Callable[[], None]
    owners: Sequence[int]  # for each of its items, the record's index in the batch


class Delivery:
    """One batch of records on its way to Google: the requests still to send, and the records lost."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = list(records)
        self.requests: deque[Request] = deque()
        self.lost: set[int] = set()
        self.reason = ""

    def lose(self, owners: Collection[int], reason: str) -> None:
        self.lost.update(owners)
        self.reason = self.reason or reason

    def is_of(self, records: Sequence[Record]) -> bool:
        return len(records) == len(self.records) and all(map(operator.is_, records, self.records))


class GoogleSink(Sink):
    """The base of the Google sinks, which sends a batch's requests and sorts their errors."""

    _modules_to_preload: ClassVar[tuple[str, ...]] = (
        "google.cloud.logging_v2",
        "google.auth.transport.requests",
        "google.auth.compute_engine",
        "google.oauth2.credentials",
        "google.oauth2.service_account",
        "encodings.idna",
    )
    _service: ClassVar[str]
    _role: ClassVar[str]

    # Set from `open` to `close`, and never pickled.
    _connection: Any = None
    _delivery: Delivery | None = None

    @abc.abstractmethod
    def _prepare(self, delivery: Delivery) -> None:
        """Add the requests for `delivery.records`. Called once for each batch, so it may keep state."""

    def write(self, records: Sequence[Record]) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery is None or not delivery.is_of(records):
            delivery = Delivery(records)
            self._prepare(delivery)
        self._deliver(delivery)

    def close(self) -> None:
        self._connection = self._delivery = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None, "_delivery": None}

    def _deliver(self, delivery: Delivery) -> None:
        while delivery.requests:
            request = delivery.requests[0]
            try:
                request.send()
            except google_client.service_errors() as error:
                self._judge(error, request, delivery)
            delivery.requests.popleft()
        if delivery.lost:
            raise PartlyDropped(len(delivery.lost), delivery.reason)

    def _judge(self, error: Exception, request: Request, delivery: Delivery) -> None:
        # The service's own text stays out of these messages, since they go into the report.
        status = google_client.status_of(error)
        if google_client.is_transient(status):
            self._delivery = delivery
            raise RetryableError(f"{self._service} is unreachable or busy (status {status})") from error
        refused = [request.owners[i] for i in google_client.refused_entries(error) or ()]
        if not 0 < len(refused) < len(request.owners):
            if status == 401:
                raise SetupError(f"{self._service}: {google_client.NO_CREDENTIALS}") from error
            if status in (403, 404):
                raise SetupError(
                    f"{self._service} refused access (status {status}). Check the project's name, enable "
                    f"the API in it, and grant this account {self._role}."
                ) from error
        delivery.lose(refused or request.owners, f"{self._service} refused some data (status {status}).")


def check_text(**options: object) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, str) and value):
            raise ValueError(f"{name} must be text that is not empty, not {value!r}")


def check_client(client: object, method: str) -> None:
    if client is not None and not hasattr(client, method) and not callable(client):
        raise TypeError(f"client must be a Google client or a function that makes one, not {client!r}")
