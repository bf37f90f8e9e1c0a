"""Google's Logging client: making one, and writing and listing entries through it.

Its public calls take no timeout, hide page boundaries and convert every entry in Python, so the layer beneath
them is used where it is there. This is the only module that does so.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import msgspec

from .._core.errors import InputError

TIMEOUT_SECONDS = 20.0
NO_CREDENTIALS = (
    "Google Cloud credentials are missing or no longer valid. Run `gcloud auth application-default login`, "
    "set GOOGLE_APPLICATION_CREDENTIALS, or give the machine a service account."
)
NO_PROJECT = "No Google Cloud project is set. Name one, or set GOOGLE_CLOUD_PROJECT."


class LogEntry(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """One entry to write to Cloud Logging."""

    insert_id: str
    timestamp: datetime  # in UTC: the client discards any other offset
    severity: str
    json_payload: dict[str, Any]
    resource: dict[str, Any] | None = None


def logging_client(given: Any, project: str | None) -> Any:
    """Give a Logging client: `given`, what it makes if it is a function, or one with the
    default credentials.
    """
    from google.auth.exceptions import DefaultCredentialsError

    try:
        if given is not None:
            return given if hasattr(given, "logger") else given()
        from google.cloud.logging_v2 import Client

        try:
            # HTTP keeps gRPC's threads out of a process that forks loader workers.
            return Client(project=project, _use_grpc=False)
        except OSError as error:
            raise InputError(NO_PROJECT) from error
    except DefaultCredentialsError as error:
        raise InputError(NO_CREDENTIALS) from error


def service_errors() -> tuple[type[Exception], ...]:
    """What a call raises when the network, the credentials or the service fail it."""
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    return GoogleAPIError, GoogleAuthError, OSError


def status_of(error: Exception) -> int:
    """The HTTP status that stands for one of `service_errors`, over either transport."""
    from google.auth.exceptions import GoogleAuthError, TransportError

    if isinstance(error, GoogleAuthError):
        return 503 if isinstance(error, TransportError) or getattr(error, "retryable", False) else 401
    return int(getattr(error, "code", None) or 503)


def is_transient(status: int) -> bool:
    return status in (408, 409, 429, 499, 500, 502, 503, 504)


def write_entries(client: Any, log: str, resource: dict[str, Any], entries: Sequence[LogEntry]) -> None:
    """Write entries in one request, which is never retried here. `log` is the log's full name."""
    api = getattr(client, "logging_api", None)
    if hasattr(api, "api_request"):
        body = {"logName": log, "resource": resource, "partialSuccess": True, "entries": entries}
        _post(api, "/entries:write", body)
    elif grpc_api := getattr(api, "_gapic_api", None):
        request = _grpc_request(log, resource, entries)
        grpc_api.write_log_entries(request=request, retry=None, timeout=TIMEOUT_SECONDS)
    else:
        from google.cloud.logging_v2 import Resource

        batch = client.logger(log.rpartition("/")[2], resource=Resource(**resource)).batch()
        for entry in entries:
            batch.log_struct(
                entry.json_payload,
                insert_id=entry.insert_id,
                timestamp=entry.timestamp,
                severity=entry.severity,
                resource=Resource(**(entry.resource or resource)),
            )
        batch.commit()


def refused_entries(error: Exception) -> list[int] | None:
    """Which entries of a request the service refused, if it says."""
    for detail in getattr(error, "details", None) or ():
        if isinstance(detail, dict) and "logEntryErrors" in detail:
            return [int(index) for index in detail["logEntryErrors"]]
    trailers: Any = getattr(getattr(error, "response", None), "trailing_metadata", tuple)()
    if packed := dict(trailers or ()).get("grpc-status-details-bin"):
        from google.cloud.logging_v2.types import WriteLogEntriesPartialErrors
        from google.rpc.status_pb2 import Status

        partial = WriteLogEntriesPartialErrors.pb()()
        if any(detail.Unpack(partial) for detail in Status.FromString(packed).details):
            return list(partial.log_entry_errors)
    return None


def list_page(client: Any, project: str, query: str, token: str, size: int) -> tuple[Iterable[Any], str]:
    """Fetch one page in one request. Give its entries as dicts, and the next page's token if there is one."""
    api, projects = client.logging_api, [f"projects/{project}"]
    if hasattr(api, "api_request"):
        body = {"resourceNames": projects, "filter": query, "orderBy": "timestamp asc", "pageSize": size}
        answer = _post(api, "/entries:list", {**body, "pageToken": token} if token else body, timeout=120)
        page = msgspec.json.decode(answer, type=_Page)
        return page.entries, page.next_page_token
    from google.protobuf.json_format import MessageToDict

    request = {"resource_names": projects, "filter": query, "order_by": "timestamp asc", "page_size": size}
    pager = api._gapic_api.list_log_entries(request={**request, "page_token": token}, retry=None, timeout=120)
    first = next(iter(pager.pages))
    payloads = (entry.json_payload for entry in type(first).pb(first).entries)
    return map(MessageToDict, payloads), first.next_page_token


class _Page(msgspec.Struct, rename="camel"):
    entries: list[Any] = []
    next_page_token: str = ""


def _post(api: Any, path: str, body: dict[str, Any], timeout: float = TIMEOUT_SECONDS) -> Any:
    return api.api_request(
        method="POST",
        path=path,
        data=msgspec.json.encode(body),
        content_type="application/json",
        expect_json=False,
        timeout=timeout,
    )


def _grpc_request(log: str, resource: dict[str, Any], entries: Sequence[LogEntry]) -> Any:
    from google.cloud.logging_v2.types import WriteLogEntriesRequest

    request = WriteLogEntriesRequest.pb()(log_name=log, resource=resource, partial_success=True)
    add = request.entries.add
    for entry in entries:
        message = add(insert_id=entry.insert_id, severity=entry.severity, resource=entry.resource)
        message.timestamp.seconds = int(entry.timestamp.timestamp())
        message.timestamp.nanos = entry.timestamp.microsecond * 1000
        message.json_payload.update(entry.json_payload)
    return WriteLogEntriesRequest.wrap(request)
