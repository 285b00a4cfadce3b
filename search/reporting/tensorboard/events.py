"""Synchronous writes of TensorBoard event files, through TensorBoard's `RecordWriter`.

`EventFileWriter` does not fit: its background thread prints a traceback when the disk is full, it
cannot replace a file atomically, and files that it creates within one second sort out of order.
"""

import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lottery.storage import write_atomically

LOG_DIRECTORY = "tensorboard"
_FILE_PREFIX = "events.out.tfevents."

type StepSummary = tuple[int, Summary]


def create_scalar_summary(values: Mapping[str, float]) -> Summary:
    return Summary(value=[{"tag": tag, "simple_value": value} for tag, value in values.items()])


def create_image_summary(tag: str, png: bytes) -> Summary:
    width, height = Image.open(io.BytesIO(png)).size
    image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
    return Summary(value=[{"tag": tag, "image": image}])


def create_file_name() -> str:
    """Return a name that sorts after earlier ones, as TensorBoard reads files in name order."""
    return f"{_FILE_PREFIX}{time.time_ns()}"


def append_events(path: Path, summaries: Iterable[StepSummary]) -> None:
    """Append `summaries` in one write, so that a killed process stores all of them or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(_serialize_events(summaries, with_header=not file.tell()))


def replace_events(directory: Path, summaries: Iterable[StepSummary]) -> None:
    """Replace the event files in `directory` with one file that holds `summaries`."""
    directory.mkdir(parents=True, exist_ok=True)
    old_paths = [*directory.glob(f"{_FILE_PREFIX}*"), *directory.glob(".*.partial")]
    content = _serialize_events(summaries, with_header=True)
    write_atomically(directory / create_file_name(), content, durable=False)
    for path in old_paths:
        path.unlink()


def has_events(directory: Path) -> bool:
    return any(path.stat().st_size for path in directory.glob(f"{_FILE_PREFIX}*"))


def read_last_step(directory: Path, tag: str) -> int:
    """Return the last step of the scalar `tag` in `directory`, or -1 if it has no value."""
    if not has_events(directory):
        return -1
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    accumulator = EventAccumulator(str(directory)).Reload()
    return int(accumulator.Scalars(tag)[-1].step) if tag in accumulator.Tags()["scalars"] else -1


def _serialize_events(summaries: Iterable[StepSummary], *, with_header: bool) -> bytes:
    buffer, wall_time = io.BytesIO(), time.time()
    writer = RecordWriter(buffer)
    if with_header:
        writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
    for step, summary in summaries:
        writer.write(Event(wall_time=wall_time, step=step, summary=summary).SerializeToString())
    return buffer.getvalue()
