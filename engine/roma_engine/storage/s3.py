"""A team's file versions: objects named PREFIX/RUN/DIGEST in an S3 bucket."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

import boto3  # type: ignore[import-untyped]
from anyio import to_thread
from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.exceptions import BaseError
from obstore.store import S3Store

from roma_engine.errors import StoreError
from roma_engine.storage.workspace import Blobs
from roma_engine.text.strings import scrub, shorten

RETRY_SECONDS = 30
REQUEST_SECONDS = 300  # Enough for the largest file on a slow line.
MOST_RETRIES = 5
CREDENTIAL_MINUTES = 9  # How long credentials are cached. boto3 renews any that have less than ten minutes left.
ERROR_CHARACTERS = 400
_NAME = re.compile(r"[A-Za-z0-9_-]+")
# No part of the prefix may consist of dots alone.
_URL = re.compile(r"s3://(?P<bucket>[A-Za-z0-9][\w.-]*)(?P<prefix>(?:/(?!\.+(?:/|$))[\w.=-]+)*)/?")
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?")


class S3Blobs:
    """No name that a model or a caller chose is part of a key, so none can lead out of a run's prefix."""

    def __init__(self, url: str, earlier: Blobs | None) -> None:
        """This blocks, because looking for credentials may run a program or ask a server."""
        location = _URL.fullmatch(url)
        if not location:
            raise StoreError(
                "storage_url must be s3://bucket or s3://bucket/prefix. Give credentials as for the AWS command "
                "line, and the address of a server other than Amazon's in AWS_ENDPOINT_URL."
            )
        self._url = url
        self._earlier = earlier
        self._secrets: list[str] = []
        endpoint = _endpoint()
        with self._translate_errors():
            session = boto3.Session()  # Unlike obstore's own search, this knows profiles and single sign-on.
            credentials = session.get_credentials()
            if not credentials:
                raise StoreError(
                    f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                    "AWS_PROFILE, or give the machine a role."
                )
            keys = credentials.get_frozen_credentials()
            self._secrets = [secret for secret in (keys.access_key, keys.secret_key, keys.token) if secret]
            config: Any = {"region": os.environ.get("AWS_REGION") or session.region_name or "us-east-1"}
            if endpoint:
                config["endpoint"] = endpoint.rstrip("/")
            self._bucket = S3Store(
                location["bucket"],
                prefix=location["prefix"].strip("/") or None,
                config=config,
                credential_provider=Boto3CredentialProvider(session, ttl=timedelta(minutes=CREDENTIAL_MINUTES)),
                client_options={
                    "allow_http": urlsplit(endpoint or "").scheme == "http",
                    "timeout": timedelta(seconds=REQUEST_SECONDS),
                },
                retry_config={"max_retries": MOST_RETRIES, "retry_timeout": timedelta(seconds=RETRY_SECONDS)},
            )

    async def put(self, run_id: str, digest: str, content: bytes) -> None:
        with self._translate_errors():
            await self._bucket.put_async(_key(run_id, digest), content)

    async def get(self, run_id: str, digest: str) -> bytes:
        key = _key(run_id, digest)
        with self._translate_errors():
            try:
                response = await self._bucket.get_async(key)
                content = bytes(await response.bytes_async())
            except FileNotFoundError:
                return await self._get_earlier(run_id, digest)
        actual_digest = await to_thread.run_sync(lambda: sha256(content).hexdigest())
        if actual_digest != digest:
            raise StoreError(f"{key} in {self._url} has been altered. Restore it from a backup.")
        return content

    async def _get_earlier(self, run_id: str, digest: str) -> bytes:
        """A version from before the bucket was configured."""
        if self._earlier:
            with suppress(StoreError):
                return await self._earlier.get(run_id, digest)
        raise StoreError(
            f"{_key(run_id, digest)} is not in {self._url}. If the run is older than storage_url, use the "
            "machine that made it."
        ) from None

    async def delete(self, run_id: str) -> None:
        with self._translate_errors():
            async for page in self._bucket.list(_key(run_id)):
                await self._bucket.delete_async([entry["path"] for entry in page])

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, BotoCoreError, ClientError) as error:
            raise StoreError(
                f"Cannot use {self._url}: {self._cause(error)}. Check that the bucket exists, and the AWS "
                "credentials, region and endpoint."
            ) from None

    def _cause(self, error: Exception) -> str:
        message = scrub(str(error).partition("\n\nDebug source")[0], self._secrets)
        code = re.search(r"<Code>(\w+)</Code>", message)
        if code:  # The rest of the server's reply may quote the signed request.
            return code[1]
        return shorten(" ".join(message.split()), ERROR_CHARACTERS)


def _endpoint() -> str | None:
    """The address of a server other than Amazon's, if the environment names one."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and not _ENDPOINT.fullmatch(endpoint):
        raise StoreError("AWS_ENDPOINT_URL must be an address such as http://host:9000, with no password in it.")
    return endpoint


def _key(*names: str) -> str:
    if not all(map(_NAME.fullmatch, names)):
        raise StoreError(f"{shorten('/'.join(names), 200)!r} cannot name a stored file.")
    return "/".join(names)


async def open_s3(url: str, earlier: Blobs | None = None) -> S3Blobs:
    """Open a bucket that exists, and see that it answers. What it lacks is looked for in `earlier`."""
    blobs = await to_thread.run_sync(S3Blobs, url, earlier)
    with blobs._translate_errors():
        await blobs._bucket.list("probe").collect_async()
    return blobs
