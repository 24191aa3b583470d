"""Repositories of the Hugging Face Hub, which limits the calls of its API.

A reader keeps to the commit that it first saw. So each folder is listed once, no file can change,
and fetching a range needs no call.
"""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from keras_sharedfeed.sources.storage import remote

T = TypeVar("T")

HUB_URL = re.compile("hf://(?!buckets/)")


class HubStore(remote.RemoteStore):
    can_change = False

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._commits: dict[tuple[str, str, str], str] = {}
        super().__init__(url, {"skip_instance_cache": True, **options})
        self._is_bucket = True

    def _fresh(self, path: str, question: Callable[[], T]) -> T | None:
        """One thread asks at a time, so that the others find its listing."""
        with remote.turn:
            is_there = self._ask(path, lambda: remote.if_any(lambda: self._pinned_url(path)))
            return self._ask(path, lambda: remote.if_any(question)) if is_there else None

    def _fetch(self, path: str, **span: int) -> bytes:
        """The client's `cat_file` would list the folder, and read 5 MB beyond the range."""
        from huggingface_hub import utils

        headers = utils.build_hf_headers(token=self._fs.token)
        if span:
            headers["Range"] = f"bytes={span['start']}-{span['end'] - 1}"
        url = self._pinned_url(path)
        response = utils.get_session().get(url, headers=headers, timeout=remote.SILENCE)
        utils.hf_raise_for_status(response)
        data = bytes(response.content)
        return remote.checked_range(data, response.status_code, **span) if span else data

    def _pinned_url(self, path: str) -> str:
        from huggingface_hub import HfApi, hf_hub_url

        with remote.turn:
            fs = self._fs
            at = fs.resolve_path(path)
            options = {"repo_type": at.repo_type, "revision": at.revision}
            if (key := (at.repo_id, at.repo_type, at.revision)) not in self._commits:
                info = HfApi(fs.endpoint, fs.token).repo_info(at.repo_id, **options)
                self._commits[key] = info.sha or at.revision
        options |= {"revision": self._commits[key], "endpoint": fs.endpoint}
        return str(hf_hub_url(at.repo_id, at.path_in_repo, **options))
