"""Rate-limited updates of `front.png`, `means.png` and the plots in TensorBoard."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb

from lottery.storage import write_atomically
from lottery.tickets import read_card
from search.analysis.effects import fit_effect_model
from search.analysis.points import Point, TicketDetails
from search.analysis.recommendation import recommend_point
from search.analysis.replicates import ReplicateGroup, group_replicates
from search.analysis.tables import format_csv
from search.formatting import escape_unprintable
from search.reporting.tensorboard import events
from search.run_layout import get_ticket_path
from search.runs.store import RunStore

FRONT_PLOT_FILE = "front.png"
_ERRORS_PLOT = "6 validation errors"


class _RateLimiter:
    """Limits a task to a fraction of the elapsed time. Unused time accumulates."""

    def __init__(self, time_fraction: float, initial_delay: float = 0) -> None:
        self._time_fraction, self._next_time = time_fraction, time.monotonic() + initial_delay

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._next_time

    @contextmanager
    def measure_usage(self) -> Iterator[None]:
        start_time = time.monotonic()
        try:
            yield
        finally:
            self._next_time += (time.monotonic() - start_time) / self._time_fraction


class PlotWriter:
    def __init__(self, store: RunStore, warn: Callable[[str], None]) -> None:
        self._store, self._objective, self._warn = store, store.spec.objective, warn
        self._front_limiter = _RateLimiter(0.008)
        self._all_plots_limiter = _RateLimiter(0.003, initial_delay=150)
        self._drawn_front, self._drawn_point_count, self._drawn_ticket = store.front[:0], 0, ""
        self._summaries: dict[str, Summary] = {}

    def update_plots(self, *, now: bool = False) -> None:
        """Redraw the outdated plots that the rate limits allow, or all of them if `now`."""
        if not (store := self._store).front:  # No point meets the limits yet.
            return
        try:
            if len(store.points) != self._drawn_point_count and (
                now or self._all_plots_limiter.is_ready
            ):
                with self._all_plots_limiter.measure_usage():
                    self._draw_plots(all_plots=True)
            elif store.front != self._drawn_front and self._front_limiter.is_ready:
                with self._front_limiter.measure_usage():
                    self._draw_plots(all_plots=False)
        except Exception as error:  # A plotting error must not end the search.
            self._warn(f"The plots cannot be drawn: {str(error).partition('\n')[0]}")

    def _draw_plots(self, *, all_plots: bool) -> None:
        from search.reporting import plots  # Importing Matplotlib takes half a second.

        store, objective, points = self._store, self._objective, list(self._store.points.values())
        write_atomically(
            store.directory / FRONT_PLOT_FILE, front_png := plots.plot_front(points, objective)
        )
        self._set_image("1 front", front_png)
        self._drawn_front = store.front
        if all_plots:
            effects = fit_effect_model(points, objective).effects
            self._set_image("4 settings", plots.plot_effects(effects, objective))
            if store.spec.search.is_experiment:
                self._draw_means(group_replicates(points))
            ticket = recommend_point(points, objective).ticket
            if ticket != self._drawn_ticket and (details := store.read_details(ticket)):
                classes = read_card(store.directory / get_ticket_path(ticket)).classes
                self._set_image("2 density by layer", plots.plot_layer_density(details, ticket))
                self._set_image(
                    "3 confusion matrix", plots.plot_confusion(details, classes, ticket)
                )
                self._draw_errors(store.points[ticket], details, classes)
                self._summaries["classes"] = text_pb("classes", _format_class_table(classes))
            self._drawn_point_count, self._drawn_ticket = len(points), ticket
        summaries = [(len(points), summary) for summary in self._summaries.values()]
        events.replace_events(store.directory / events.LOG_DIRECTORY / "overview", summaries)

    def _draw_errors(self, point: Point, details: TicketDetails, classes: list[str]) -> None:
        from lottery.inference import Misclassification
        from search.reporting import plots

        if details.val_errors is None or not (val := self._store.val_split):
            self._summaries.pop(_ERRORS_PLOT, None)
            return
        errors = [
            Misclassification(
                val.names[index],
                classes[val.labels[index]],
                classes[predicted_class],
                probability,
                val.images[index],
            )
            for index, predicted_class, probability in details.val_errors
        ]
        error_count = max(len(errors), round((1 - point.val_accuracy) * len(val.labels)))
        title = f"Validation errors of ticket {point.ticket}"
        self._set_image(_ERRORS_PLOT, plots.plot_errors(errors, error_count, title))

    def _draw_means(self, groups: list[ReplicateGroup]) -> None:
        from search.reporting import plots

        directory, png = self._store.directory, plots.plot_means(groups, self._objective)
        write_atomically(directory / "means.png", png)
        write_atomically(
            directory / "means.csv", format_csv([group.row for group in groups]).encode()
        )
        self._set_image("5 means", png)

    def _set_image(self, name: str, png: bytes) -> None:
        self._summaries[name] = events.create_image_summary(f"at a glance/{name}", png)


def _format_class_table(classes: list[str]) -> str:
    """Return a Markdown table of `classes`, with markup in their names escaped."""
    names = (
        re.sub(r"[\W_]", lambda match: f"&#{ord(match[0])};", escape_unprintable(name))
        for name in classes
    )
    rows = (f"{index} | {name}" for index, name in enumerate(names))
    return "\n".join(["number | class", "--- | ---", *rows])
