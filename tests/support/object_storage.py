"""A bucket on the local disk, for tests that run outside a network namespace."""

import io
from contextlib import contextmanager

from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from lottery.storage import write_atomically


class FakeStorage:
    """The methods of a `pyarrow.fs.FileSystem` that the product calls. s3://bucket is `bucket`."""

    def __init__(self, root):
        self._root, self._filesystem = root, SubTreeFileSystem(str(root), LocalFileSystem())
        self.bucket = root / "bucket"
        self.bucket.mkdir()
        self.is_available = True
        self.reads = []
        self.on_change = lambda path: None
        """Called after each write and deletion."""

    def get_file_info(self, selector):
        self._require_availability()
        return self._filesystem.get_file_info(selector)

    def open_input_file(self, path):
        self._require_availability()
        self.reads.append(path)
        return self._filesystem.open_input_file(path)

    @contextmanager
    def open_output_stream(self, path, compression):
        self._require_availability()
        yield (stream := io.BytesIO())
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._root / path, stream.getvalue(), durable=False)
        self.on_change(path)

    def delete_file(self, path):
        self._require_availability()
        (self._root / path).unlink()
        self.on_change(path)

    def _require_availability(self):
        if not self.is_available:
            raise OSError("NETWORK_CONNECTION")
