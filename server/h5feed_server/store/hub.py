"""Reads from the Hugging Face Hub. Its library lists the files, and knows their URLs and the token.

The bytes come as from any HTTP server, since the library would have each range redirected anew.
"""

import threading
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from h5feed_server.store import retries
from h5feed_server.store.buckets import LISTING_TIMEOUT, library_faults
from h5feed_server.store.replies import library
from h5feed_server.store.retries import LastingFault
from h5feed_server.store.web import HttpService

T = TypeVar("T")


class HubService(HttpService):
    """All threads of a process share one."""

    def __init__(self) -> None:
        super().__init__()
        self._hub = library("huggingface_hub")
        self._system = self._hub.HfFileSystem(skip_instance_cache=True)

    def matching(self, pattern: str) -> list[str]:
        # A file system keeps its listings for good, and would miss the files of later commits.
        system = self._hub.HfFileSystem(skip_instance_cache=True)
        found = self._call(lambda: system.glob(pattern, detail=True), LISTING_TIMEOUT)
        return [f"hf://{name}" for name in found if found[name]["type"] == "file"]

    def locate(self, url: str) -> str:
        endpoint = self._system.endpoint
        file = self._call(lambda: self._system.resolve_path(url), 3 * retries.TIMEOUT)
        if hasattr(file, "bucket_id"):
            return super().locate(f"{endpoint}/{file.root}/resolve/{urllib.parse.quote(file.path)}")
        options = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": endpoint}
        return super().locate(self._hub.hf_hub_url(file.repo_id, file.path_in_repo, **options))

    def _credentials(self, url: str) -> Callable[[Any], Any]:
        def authorise(request: Any) -> Any:
            request.headers.update(self._hub.utils.build_hf_headers(token=self._system.token))
            return request

        return authorise

    def _call(self, function: Callable[[], T], seconds: float) -> T:
        """The library would wait for ever, so it runs in a thread that can be left behind."""
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        with library_faults(self._system.endpoint):
            threading.Thread(target=run, name="h5feed-hub", daemon=True).start()
            if not isinstance(result.exception(seconds), FileNotFoundError):
                return result.result()
        self._system.invalidate_cache()  # It would remember that the repository is missing.
        raise LastingFault(
            "there is no such repository or revision, or it is private; check the URL and HF_TOKEN"
        )
