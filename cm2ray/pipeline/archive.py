"""Keeping the results that a run with other settings or data replaces."""

from collections.abc import Mapping

from cm2ray import storage
from cm2ray.signals.recordings import is_hidden

_ARCHIVE = "_previous"


def archive_results(
    output: str, result_names: list[str], new_contents: Mapping[str, bytes | None]
) -> str | None:
    """Copy the results in ``output`` to a new directory, unless the run reproduces them.

    ``new_contents`` has the files that identify a result, with ``None`` for one that will be
    removed. ``result_names`` are the other files and directories. Returns the copy's URI.
    """
    old_contents = {
        name: storage.read_bytes(f"{output}/{name}")
        for name in new_contents
        if storage.exists(f"{output}/{name}")
    }
    if all(content == new_contents[name] for name, content in old_contents.items()):
        return None
    key = storage.compute_digest(old_contents, bytes.hex)
    archive = f"{output}/{_ARCHIVE}/{key[:8]}"
    names = set(old_contents)
    for name in result_names:
        if storage.exists(f"{output}/{name}"):
            names.add(name)
        else:
            names.update(f"{name}/{file}" for file, _ in storage.list_files(f"{output}/{name}"))
    for name in sorted(names):
        # A copy from an interrupted run is older than what that run left in output.
        if not is_hidden(name) and not storage.exists(f"{archive}/{name}"):
            storage.copy(f"{output}/{name}", f"{archive}/{name}")
    return archive
