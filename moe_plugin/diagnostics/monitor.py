"""Watches a model's MoE layers: reduces their counters once an interval, raises alarms, and writes the files."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_plugin.config.fields import build
from moe_plugin.diagnostics.alarm import Alarm
from moe_plugin.diagnostics.counters import reduced_shapes, total_size, views
from moe_plugin.diagnostics.files import Layer, RoutingWriter, read_routing
from moe_plugin.diagnostics.interval import Interval, build_interval
from moe_plugin.diagnostics.names import OUTER_TERMS
from moe_plugin.diagnostics.observer import LayerObserver
from moe_plugin.diagnostics.options import Monitoring
from moe_plugin.diagnostics.queue import UpdateQueue
from moe_plugin.diagnostics.watched import WatchedLayer, watched_moe
from moe_plugin.errors import ConfigError, nearest
from moe_plugin.groups import gathered_objects, world_group
from moe_plugin.layer import MoE
from moe_plugin.notices import logger


class Monitor:
    """For a loop of your own. Every rank of the job makes the same calls, and rank 0 writes to `folder`.

    >>> monitor = Monitor("run/routing", every=10)
    >>> monitor.attach(model)
    >>> interval = monitor.end_step(step, loss)  # after each optimizer step, and after `Step.end`
    >>> monitor.close()

    Args:
        **options: the fields of `Monitoring`.
    """

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        self.folder, self.options = folder, build(Monitoring, options)
        self._observers: dict[str, LayerObserver] = {}
        self._queue = UpdateQueue()
        self._models: list[nn.Module] = []
        self._layers: tuple[Layer, ...] = ()  # of all ranks, once open
        self._holders: dict[str, list[int]] = {}
        self._writer: RoutingWriter | None = None
        self._losses: Tensor | None = None  # each of `OUTER_TERMS`, as sum and weight
        self._step = self._logged = 0

    def attach(self, model: nn.Module | Sequence[nn.Module]) -> None:
        """Watch a model, or some of this rank's chunks of one, whether or not they hold MoE layers."""
        if self._layers:
            raise ConfigError("The monitor has started; attach every model chunk before the first step.")
        root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
        self._models.append(root)
        for path, module in root.named_modules():
            if watched := self._watched(path or "moe", module):
                if watched.layer.name in self._observers:
                    raise ConfigError(f"Two layers are named {watched.layer.name!r}; attach their models as one list.")
                observer = self._observers[watched.layer.name] = LayerObserver(watched, self._queue)
                observer.stopwatch.armed = True

    def _watched(self, path: str, module: nn.Module) -> WatchedLayer | None:
        if describe := getattr(module, "watched_layer", None):  # An attached transformers block.
            return describe(path)
        return watched_moe(path, module) if isinstance(module, MoE) else None

    def open(self, step: int = 0) -> None:
        """Start after `step` finished steps, and forget what the files hold beyond. The first `end_step` does this."""
        by_rank = _from_all_ranks([observer.layer for observer in self._observers.values()])
        layers = {layer.name: layer for held in by_rank for layer in held}
        if not layers:
            raise ConfigError("The model holds no MoE layer to monitor; add one, or remove the monitor.")
        ordered = tuple(layers[name] for name in sorted(layers, key=_in_number_order))
        self._holders = {name: [] for name in layers}
        for rank, held in enumerate(by_rank):
            for layer in held:
                self._holders[layer.name].append(rank)
        alarm = _from_all_ranks(self._resume(ordered, step) if _rank() == 0 else None)[0]
        if isinstance(alarm, ConfigError):
            raise alarm
        self._alarm: Alarm = alarm
        self._layers, self._step = ordered, step
        self._begin_interval()

    def _begin_interval(self) -> None:
        self._logged = self._step
        for observer in self._observers.values():
            observer.begin_interval(self._step)

    def state_dict(self) -> dict[str, Any]:
        """Collective. Save it in a checkpoint, so that the metrics that compare steps have no gap at a resume."""
        mine = {name: p.history() for name, p in self._observers.items() if self._holders.get(name, [0])[0] == _rank()}
        return {name: history for held in _from_all_ranks(mine) for name, history in held.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after `attach`, once the model has loaded its checkpoint."""
        for name in state.keys() & self._observers.keys():
            self._observers[name].load_history(state[name])

    def _resume(self, layers: tuple[Layer, ...], step: int) -> Alarm | ConfigError:
        """An error is returned, so that every rank can raise it."""
        alarm = Alarm(layers, self.options.alarm)
        try:
            self._writer = RoutingWriter(self.folder, layers, step)
            alarm.save_thresholds(self.folder)
            alarm.replay(read_routing(self.folder))
        except OSError as error:
            return ConfigError(f"{str(self.folder)!r} cannot be written: {error.strerror}. Choose another folder.")
        except ConfigError as error:
            return error
        return alarm

    def add_loss(self, loss: Tensor | float, weight: Tensor | float = 1.0, *, term: str = "task") -> None:
        """Add to the interval's mean of a weighted term outside the MoE layers: `task`, `mtp` or `other`."""
        if term not in OUTER_TERMS:
            raise ConfigError(f"term={term!r} is unknown. {nearest(term, OUTER_TERMS)}")
        if self._losses is None:
            self._losses = torch.zeros(len(OUTER_TERMS), 2, dtype=torch.float64, device=self._device)
        row = self._losses[list(OUTER_TERMS).index(term)]
        row[0] += (loss.detach().reshape(()) if isinstance(loss, Tensor) else loss) * weight
        row[1] += weight

    def end_step(self, step: int, loss: Tensor | float | None = None) -> Interval | None:
        """`step` counts finished optimizer steps. Returns the interval that ends with it, if one does."""
        if not self._layers:
            self.open(step - 1)
        if loss is not None:
            self.add_loss(loss)
        self._step, every = step, self.options.every
        interval = self.flush() if step // every > self._logged // every else None  # Step numbers may skip.
        for observer in self._observers.values():
            observer.stopwatch.armed = (step + 1) % every == 0
        return interval

    def flush(self) -> Interval | None:
        """End the interval now, unless it is empty. This is the one place that communicates or waits for the device."""
        if self._step <= self._logged:
            return None
        interval = self._reduce()
        interval.findings.extend(self._alarm.update(interval))
        if _rank() == 0:
            for finding in interval.findings:
                logger.warning("Routing alarm. %s", finding)
            self._write(interval)
        self._begin_interval()
        return interval

    def close(self) -> Interval | None:
        """Record the last steps, and leave the model as it was."""
        interval = self.flush()
        self.detach()
        return interval

    def detach(self) -> None:
        """Leave the model without recording. One rank can do this alone, as after an error."""
        for observer in self._observers.values():
            observer.close()
        self._observers, self._models, self._layers, self._losses, self._step = {}, [], (), None, self._logged
        self._queue = UpdateQueue()

    @property
    def _device(self) -> torch.device:
        parameters = (parameter for model in self._models for parameter in model.parameters())
        return next(parameters, torch.empty(0)).device

    def _reduce(self) -> Interval:
        layers, turn, sampled = self._layers, (self._step - 1) // self.options.every, self.options.sampled_layers
        shapes = [
            reduced_shapes(layer, len(self._holders[layer.name]), (index - turn * sampled) % len(layers) < sampled)
            for index, layer in enumerate(layers)
        ]
        sizes = [2 * len(OUTER_TERMS), *map(total_size, shapes)]
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=self._device)
        losses, *parts = flat.split(sizes)
        if self._losses is not None:
            losses.copy_(self._losses.flatten())
            self._losses.zero_()
        self._queue.flush()
        for layer, part, shape in zip(layers, parts, shapes, strict=True):
            if observer := self._observers.get(layer.name):
                holders = self._holders[layer.name]
                holder = holders.index(_rank())
                observer.drain(part, views(part, shape), holder, leads=holder == turn % len(holders))
        self._queue.clear()
        if dist.is_initialized() and dist.get_world_size() > 1:
            dist.all_reduce(flat)
        totals, *arrays = (part.numpy() for part in flat.cpu().split(sizes))
        counters = [views(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
        return build_interval(layers, counters, self._step, self._step - self._logged, totals.reshape(-1, 2))

    def _write(self, interval: Interval) -> None:
        # A full or flaky disk must not end the training. Opening the files again cuts off a half-written interval.
        try:
            self._writer = self._writer or RoutingWriter(self.folder, self._layers, self._logged)
            self._writer.append(interval.rows, interval.findings)
        except (OSError, ConfigError) as error:
            self._writer = None
            logger.warning("The routing metrics up to step %d were not written: %s", self._step, error)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _from_all_ranks(value: Any) -> list[Any]:
    return gathered_objects(value, world_group())


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
