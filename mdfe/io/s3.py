"""Storage on S3. Each write is one atomic `PutObject`, and S3's preconditions decide who creates a key."""

import os
import random
import time
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from mdfe.cli.console import print_message
from mdfe.io.storage import Storage

OUTAGE_TIMEOUT_SECONDS = 600.0
MAX_BACKOFF_SECONDS = 5.0
CONNECT_TIMEOUT_SECONDS = 10.0
# Set for workers: their driver has reached the storage, so a connection error is an outage and not a wrong address.
REACHED_VARIABLE = "MDFE_STORAGE_REACHED"

# The `allow_` options have no effect, since no bucket is ever created or deleted. pyarrow's URIs have them.
_URI_OPTIONS = (
    *("endpoint_override", "scheme", "region", "tls_ca_file_path"),
    *("allow_bucket_creation", "allow_bucket_deletion"),
)
_MISSING_CODES = ("NoSuchKey", "404")
_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class S3Storage(Storage):
    def __init__(self, location: str) -> None:
        import boto3
        from botocore.config import Config

        uri = urlsplit(location)
        options = dict(parse_qsl(uri.query))
        if unknown := sorted(options.keys() - _URI_OPTIONS):
            raise ValueError(f"unknown URI option '{unknown[0]}'; choose from {', '.join(_URI_OPTIONS[:4])}")
        self._bucket, self._prefix = uri.netloc.rpartition("@")[2], unquote(uri.path).strip("/")
        if not self._bucket or ":" in self._bucket or "@" in uri.path:
            raise ValueError("write s3://BUCKET/PATH, and percent-encode each / in the credentials as %2F")
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        config = Config(
            retries={"mode": "standard"},
            connect_timeout=CONNECT_TIMEOUT_SECONDS,
            # Many S3-compatible servers reject the checksum trailer that boto3 sends by default.
            request_checksum_calculation="when_required" if endpoint else "when_supported",
        )
        credentials = [unquote(part) if part else None for part in (uri.username, uri.password)]
        self._is_reached = False  # A malformed profile or endpoint is not retried.
        self._client = self._call_with_retries(
            lambda: boto3.Session(*credentials, region_name=options.get("region")).client(
                "s3", endpoint_url=endpoint, config=config, verify=options.get("tls_ca_file_path")
            )
        )
        self._is_reached = REACHED_VARIABLE in os.environ

    def read_file(self, name: str, byte_count: int | None = None) -> bytes | None:
        byte_range = {} if byte_count is None else {"Range": f"bytes=0-{byte_count - 1}"}
        content = self._call_with_retries(
            lambda: self._client.get_object(**self._get_bucket_and_key(name), **byte_range)["Body"].read(),
            ignored_codes=(*_MISSING_CODES, "InvalidRange"),  # An empty object gives the latter.
        )
        return content or None

    def get_size(self, name: str) -> int:
        return response["ContentLength"] if (response := self._head_object(name)) else 0

    def write_file(self, name: str, content: bytes) -> None:
        self._call_with_retries(lambda: self._client.put_object(**self._get_bucket_and_key(name), Body=content))

    def create_file(self, name: str, content: bytes, is_valid: Callable[[], bool] = lambda: True) -> bool:
        metadata = {"writer": uuid.uuid4().hex}

        def put_object(**precondition: str) -> Any:
            arguments = self._get_bucket_and_key(name) | precondition | {"Body": content, "Metadata": metadata}
            return self._call_with_retries(lambda: self._client.put_object(**arguments), ignored_codes=_CONFLICT_CODES)

        while True:
            existing = self._head_object(name)
            if existing and existing["Metadata"].get("writer") == metadata["writer"]:
                return True  # The upload succeeded, its response was lost, and the retry failed its precondition.
            if existing and existing["ContentLength"] and is_valid():
                return False
            if put_object(IfMatch=existing["ETag"]) if existing else put_object(IfNoneMatch="*"):
                return True

    def delete_file(self, name: str) -> None:
        self._call_with_retries(lambda: self._client.delete_object(**self._get_bucket_and_key(name)))

    def _list_directory(self, directory: str) -> tuple[dict[str, int], list[str]]:
        prefix = f"{self._get_bucket_and_key(directory)['Key']}/"
        paginator = self._client.get_paginator("list_objects_v2")
        listing = self._call_with_retries(
            lambda: paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/").build_full_result()
        )
        sizes = {item["Key"].removeprefix(prefix): item["Size"] for item in listing.get("Contents", ())}
        return sizes, [item["Prefix"].removeprefix(prefix).rstrip("/") for item in listing.get("CommonPrefixes", ())]

    def _get_bucket_and_key(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}".lstrip("/")}

    def _head_object(self, name: str) -> Any:
        return self._call_with_retries(
            lambda: self._client.head_object(**self._get_bucket_and_key(name)), ignored_codes=_MISSING_CODES
        )

    def _call_with_retries(self, request: Callable[[], Any], ignored_codes: tuple[str, ...] = ()) -> Any:
        """Return the result of `request`, or None if S3 answers with one of `ignored_codes`. Raise OSError otherwise.

        boto3 retries a request for a few seconds. Once the server has responded, this retries transient errors and
        truncated response bodies with exponential backoff for `OUTAGE_TIMEOUT_SECONDS`.
        """
        from botocore.exceptions import BotoCoreError, ClientError

        deadline, backoff_seconds, result = None, 0.1, None
        try:
            while True:
                try:
                    result = request()
                    break
                except (BotoCoreError, ClientError) as error:
                    if isinstance(error, ClientError) and error.response["Error"].get("Code") in ignored_codes:
                        break
                    if not (self._is_reached and _is_transient(error)):
                        raise OSError(f"S3: {' '.join(str(error).split())}") from None
                    if deadline is None:
                        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
                        print_message(
                            f"S3 is unavailable; retrying for up to {OUTAGE_TIMEOUT_SECONDS / 60:.0f} minutes."
                        )
                    if time.monotonic() > deadline:
                        raise OSError(
                            f"S3 was unavailable for {OUTAGE_TIMEOUT_SECONDS / 60:.0f} minutes: {error}"
                        ) from None
                time.sleep(random.uniform(backoff_seconds / 2, backoff_seconds))
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        except BaseException:
            if deadline:  # After a timeout or an interrupt, cleanup must not wait for `OUTAGE_TIMEOUT_SECONDS` again.
                self._is_reached = False
            raise
        self._is_reached = True
        return result


def _is_transient(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"].get("HTTPStatusCode")
        return status in _TRANSIENT_STATUSES or error.response["Error"].get("Code") == "RequestTimeout"
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError)
