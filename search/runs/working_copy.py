"""The local directory in which a driver writes a run that is in object storage."""

import hashlib
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lottery.errors import InputError
from lottery.storage import RemotePath, StorageError, get_cache_directory, write_atomically
from search.errors import SearchFailed, UploadFailed
from search.run_layout import STOP_FILE
from search.runs import lease as leases
from search.runs.lease import Lease, LeaseLost
from search.runs.location import create_unwritable_error, download_run, validate_run_destination
from search.runs.run_lock import hold_lock
from search.runs.upload import RunUploader

MIN_UPLOAD_INTERVAL_SECONDS, MAX_UPLOAD_INTERVAL_SECONDS = 1.0, 5.0


@contextmanager
def open_working_copy(
    remote: RemotePath, print_message: Callable[[str], None], get_timeout: Callable[[], float]
) -> Iterator[Path]:
    """Take the lease of `remote`, and yield a copy of it whose changes are uploaded.

    `get_timeout` gives the seconds for which the last upload is retried during an outage.
    """
    parent = get_cache_directory().absolute() / "runs" / _hash_uri(remote)
    directory, lease_record = parent / "run", parent / "lease"
    parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(parent, remote):
        is_run = validate_run_destination(remote)
        previous_lease = lease_record.read_text() if lease_record.exists() else None
        try:
            lease = Lease.acquire(remote, previous_lease, print_message)
        except (FileNotFoundError, StorageError) as error:
            raise create_unwritable_error(remote, error) from error
        synchronizer = _Synchronizer(directory, remote, lease, print_message)
        try:
            # A copy is at least as recent as the remote run, unless another driver ran since.
            if not (previous_lease and previous_lease == lease.predecessor and directory.exists()):
                lease_record.unlink(missing_ok=True)
                _archive_copy(directory, previous_lease, print_message)
                if is_run := validate_run_destination(remote):
                    download_run(remote, directory)
            write_atomically(lease_record, lease.name.encode())
            synchronizer.start_uploads()
            yield directory
        except (InputError, SearchFailed) as error:
            error.args = (str(error).replace(str(directory), str(remote)),)
            raise
        finally:
            if synchronizer.finish_uploads(get_timeout()):
                if not (is_run or directory.exists()):  # The input was refused.
                    with suppress(OSError):
                        lease.delete()
                lease_record.unlink(missing_ok=True)
                shutil.rmtree(directory, ignore_errors=True)


class _Synchronizer:
    """The threads that renew the lease and upload. Neither delays the other, or the search."""

    def __init__(
        self,
        directory: Path,
        remote: RemotePath,
        lease: Lease,
        print_message: Callable[[str], None],
    ) -> None:
        self._directory, self._remote, self._lease = directory, remote, lease
        self._print_message = print_message
        self._search_ended, self._uploads_ended = threading.Event(), threading.Event()
        self._error: Exception | None = None
        """The error of the latest upload, if it failed."""
        self._upload_thread: threading.Thread | None = None
        self._renewal_thread = threading.Thread(target=self._renew_lease, daemon=True)
        self._renewal_thread.start()

    def start_uploads(self) -> None:
        uploader = RunUploader(self._directory, self._remote, self._lease.verify_ownership)
        self._upload_thread = threading.Thread(
            target=self._run_uploads, args=[uploader], daemon=True
        )
        self._upload_thread.start()

    def finish_uploads(self, timeout: float) -> bool:
        """Upload the remaining changes and release the lease, or raise `UploadFailed`.

        Return whether uploads were started.
        """
        self._search_ended.set()
        thread, deadline = self._upload_thread, time.monotonic() + timeout
        try:
            # A large upload may take longer than the timeout, which applies only to failures.
            while thread and thread.is_alive():
                if self._error and time.monotonic() > deadline:
                    break
                thread.join(0.1)
        except KeyboardInterrupt:
            self._error = self._error or OSError("The upload was interrupted.")
        error = self._error
        self._uploads_ended.set()
        if isinstance(error, LeaseLost):
            raise UploadFailed(f"{error} This search's own results are in {self._directory}.")
        if error:
            raise UploadFailed(
                f"The latest results are only in {self._directory}. The same command on this "
                f"machine uploads them. {error}"
            )
        self._renewal_thread.join()
        with suppress(OSError):  # The lease also expires.
            self._lease.release()
        return thread is not None

    def _renew_lease(self) -> None:
        while not self._uploads_ended.wait(leases.RENEWAL_SECONDS):
            with suppress(OSError):  # The upload thread reports an outage.
                try:
                    should_stop = self._lease.verify_ownership()
                    self._lease.renew()
                except LeaseLost:
                    should_stop = True
                if should_stop:
                    (self._directory / STOP_FILE).touch()

    def _run_uploads(self, uploader: RunUploader) -> None:
        start_time = time.monotonic()
        while not self._uploads_ended.is_set():
            # The first uploads are frequent, as `--detach` waits for them.
            interval = max((time.monotonic() - start_time) / 10, MIN_UPLOAD_INTERVAL_SECONDS)
            is_final = self._search_ended.wait(min(interval, MAX_UPLOAD_INTERVAL_SECONDS))
            try:
                uploader.upload_changes(is_final=is_final)
            except LeaseLost as error:
                self._error = error
                return
            except Exception as error:
                if not self._error:
                    self._print_message(f"Warning: uploads fail, and are being retried. {error}")
                self._error = error
                time.sleep(MIN_UPLOAD_INTERVAL_SECONDS)
                continue
            if self._error:
                self._print_message(f"{self._remote} is up to date again.")
            self._error = None
            if is_final:
                return


def _hash_uri(remote: RemotePath) -> str:
    return hashlib.sha256(str(remote).encode()).hexdigest()[:16]


def _archive_copy(directory: Path, lease: str | None, print_message: Callable[[str], None]) -> None:
    """Remove an outdated copy. One that a driver wrote may hold results, and is only renamed."""
    if lease and directory.exists():
        destination = directory.rename(directory.with_name(f"superseded-{lease}"))
        print_message(f"The run has changed since this machine wrote {destination}, which is kept.")
    shutil.rmtree(directory, ignore_errors=True)
