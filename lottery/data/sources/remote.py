"""Downloads a data source from object storage into the cache."""

from pathlib import Path, PurePosixPath

from lottery.data.sources.directory_tree import IMAGE_SUFFIXES, is_visible
from lottery.data.sources.manifest import MANIFEST_SUFFIXES
from lottery.errors import InputError
from lottery.storage.remote import RemotePath, delete_other_files, fetch_file


def fetch_data(uri: str) -> Path:
    """Return an up-to-date local copy of a directory or a file, with the images of a manifest."""
    remote = RemotePath.parse_uri(uri)
    is_file = remote.get_file_state() is not None
    if is_file and not remote.key.lower().endswith(MANIFEST_SUFFIXES):
        return fetch_file(uri)
    root = remote.parent if is_file else remote
    files = root.list_files()
    if not files:
        raise InputError(f"{uri} does not exist. Check the bucket and the path.")
    delete_other_files(root.local_copy, files)
    needed = {
        name: state
        for name, state in files.items()
        if all(map(is_visible, name.split("/")))
        and (not is_file or PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES)
    }
    root.download_files(needed, root.local_copy)
    return fetch_file(uri) if is_file else remote.local_copy
