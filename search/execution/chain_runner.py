"""The computation of a trial: a screening, or one chain for each replicate."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import lottery
from lottery.data import Dataset
from lottery.metrics import Limits
from lottery.network import Network
from lottery.screening import Screener
from lottery.stages import TrainedRound
from lottery.training import Recipe, Task, TrainingWork
from lottery.updating import UpdateChain
from lottery.user_code import UserCode, use_user_code
from search.analysis.points import Point, TicketDetails
from search.execution.events import RoundResult, TrialEnded
from search.runs.environments import get_environment
from search.spec.backbone_space import create_recipe
from search.spec.params import (
    EPOCHS_KEY,
    SCREENING_KEY,
    Backbone,
    Params,
    get_backbone,
    get_settings,
    get_train_values,
)

if TYPE_CHECKING:
    from lottery.storage import DiskCache
    from search.cluster.remote_cache import RemoteCache


@dataclass(frozen=True, kw_only=True)
class ChainJob:
    """The inputs that all trials of a search share."""

    networks: Mapping[str | None, Network]
    """By the parameter `network`, which is None if the spec fixes the network."""
    targets: Mapping[int | None, Dataset]
    """The target data by the parameter `image_size`, likewise."""
    recipe: Recipe
    source: Task | None
    depth_ratios: Sequence[float | None]
    searches_backbones: bool
    """If so, each trial completes the recipes, and a pretrained network gets a fitted head."""
    seeds: Sequence[int]
    """The seed of each replicate."""
    controls: Sequence[str]
    rewinds: Sequence[int | str]
    user_code: Mapping[str, UserCode] = field(default_factory=dict)
    """The user's criteria, allocations, freezing policies and networks, by reference."""
    limits: Limits = field(default_factory=Limits)
    approach_epochs: float | None = None
    """The length of the stages before the limits are met, if that is not each trial's own."""
    compile: bool = False
    updates_ticket: bool = False
    """If so, the network holds a whole ticket, and trials fine-tune it without pruning."""

    def is_screenable(self, network: Network) -> bool:
        return self.searches_backbones and not self.source and network.is_screenable


class ChainRunner:
    """Runs a worker's trials. The next trial reuses the latest model and features if it can."""

    def __init__(
        self,
        job: ChainJob,
        cache: DiskCache | RemoteCache,
        device: str,
        on_step: Callable[[], None],
    ) -> None:
        self.warning: str | None = None
        self.prefetches_rounds = False
        self._job, self._cache, self._device, self._on_step = job, cache, device, on_step
        self._chains: dict[Hashable, lottery.Chain] = {}
        self._screeners: dict[Hashable, Screener] = {}
        self._update: UpdateChain | None = None
        self._earlier_work = TrainingWork()

    @property
    def work(self) -> TrainingWork:
        if self._update:
            return self._update.work
        return sum((chain.work for chain in [*self._chains.values()]), self._earlier_work)

    def run_trial(self, number: int, params: Params) -> Iterator[RoundResult | TrialEnded]:
        environment = get_environment(self._device)
        try:
            for replicate, result in self.iter_rounds(params):
                point = Point.from_card(result.ticket.card, number, replicate)
                details = TicketDetails(
                    layers=result.layers,
                    confusion=result.confusion,
                    val_errors=list(result.val_errors),
                    previous_counts=result.previous_counts,
                )
                yield RoundResult(
                    point, result.ticket.to_bytes, result.curves, details, environment
                )
        # These errors are deterministic. After any other, the trial is retried on a new worker.
        except (lottery.Diverged, lottery.InputError) as error:
            yield TrialEnded(str(error))
        else:
            yield TrialEnded()

    def iter_rounds(self, params: Params) -> Iterator[tuple[int, TrainedRound]]:
        """Yield the replicate and the result of each round of a trial."""
        run = self._screen_depths if SCREENING_KEY in params else self._run_replicates
        with use_user_code(self._job.user_code.values()):
            yield from self._run_updates(params) if self._job.updates_ticket else run(params)

    def _run_updates(self, params: Params) -> Iterator[tuple[int, TrainedRound]]:
        job = self._job
        self._update = self._update or UpdateChain(
            job.networks[None],
            Task(job.targets[None], job.recipe),
            limits=job.limits,
            cache=self._cache,
            device=self._device,
            on_step=self._on_step,
        )
        replicates = [self._update.run(get_settings(params), seed) for seed in job.seeds]
        for results in zip(*replicates, strict=True):
            yield from enumerate(_record_params(result, params) for result in results)

    def _screen_depths(self, params: Params) -> Iterator[tuple[int, TrainedRound]]:
        settings = lottery.Settings(recovery="reconstruct", keep_ratio=1)
        for depth_ratio in self._job.depth_ratios:
            depth_params = params | Backbone(depth_ratio=depth_ratio).params
            chain = self._get_chain(depth_params, trains=False)
            yield 0, _record_params(next(chain.run(settings, self._job.seeds[0])), depth_params)

    def _run_replicates(self, params: Params) -> Iterator[tuple[int, TrainedRound]]:
        job, settings = self._job, get_settings(params).with_user_code(self._job.user_code)
        chain = self._get_chain(params, trains=settings.retrains or bool(job.controls))
        network = job.networks[get_backbone(params).network]
        starts_frozen = job.is_screenable(network) and not settings.retrains
        epochs = float(params[EPOCHS_KEY]) if job.approach_epochs else None
        # Replicates are interleaved, so that all are at the same round when the trial is paused.
        replicates = [chain.run(settings, seed, job.controls, epochs) for seed in job.seeds]
        for replicate, rounds in itertools.cycle(enumerate(replicates)):
            if (result := next(rounds, None)) is None:
                return
            card = result.ticket.card
            is_frozen = starts_frozen and not (card.round or card.control)
            marker: Params = {SCREENING_KEY: True} if is_frozen else {}
            yield replicate, _record_params(result, params | marker)

    def _get_chain(self, params: Params, *, trains: bool) -> lottery.Chain:
        if self._job.approach_epochs:  # Trials of any length then share their first stages.
            params = params | {EPOCHS_KEY: self._job.approach_epochs}
        key = get_backbone(params), frozenset(get_train_values(params).items()), trains
        if key not in self._chains:
            self._earlier_work, self._chains = self.work, {}  # This frees the device's memory.
            self._chains = {key: self._create_chain(params, trains=trains)}
        return self._chains[key]

    def _create_chain(self, params: Params, *, trains: bool) -> lottery.Chain:
        job, backbone = self._job, get_backbone(params)
        network, recipe, source = job.networks[backbone.network], job.recipe, job.source
        initial = None
        depth_ratio = backbone.depth_ratio or network.architecture.depth_ratio
        if job.searches_backbones:
            recipe = create_recipe(job.recipe, network, params)
            source = source and replace(source, recipe=create_recipe(source.recipe, network, {}))
        if job.is_screenable(network):
            screener = self._get_screener(backbone)
            initial = screener.fit_head(depth_ratio)
            if trains and "flip" not in recipe.model_fields_set:
                flip = screener.detect_mirror_symmetry(initial, depth_ratio)
                recipe = recipe.model_copy(update={"flip": flip})
        return lottery.Chain(
            network.truncate_blocks(depth_ratio),
            Task(job.targets[backbone.image_size], recipe),
            source,
            cache=self._cache,
            rewinds=job.rewinds,
            device=self._device,
            on_step=self._on_step,
            compile=job.compile,
            initial=initial,
            limits=job.limits,
        )

    def _get_screener(self, backbone: Backbone) -> Screener:
        if (key := backbone.without_depth) not in self._screeners:
            network = self._job.networks[backbone.network]
            screener = Screener(
                network,
                self._job.targets[backbone.image_size],
                [ratio or network.architecture.depth_ratio for ratio in self._job.depth_ratios],
                cache=self._cache,
                device=self._device,
                on_step=self._on_step,
            )
            self._screeners = {key: screener}
        return self._screeners[key]


def _record_params(result: TrainedRound, params: Params) -> TrainedRound:
    """Return `result` with the trial's parameters in its ticket's card."""
    card = result.ticket.card
    card = card.model_copy(update={"params": params | {"keep_ratio": card.params["keep_ratio"]}})
    return replace(result, ticket=replace(result.ticket, card=card))
