"""A model that every strategy can run, and a fit that returns what one rank saw."""

from dataclasses import dataclass, field

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lightning_nndebug as nnd
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.loss.rules import Baseline
from lightning_nndebug.checks.parameters.rules import Weights
from lightning_nndebug.core.probe import Probe
from tests.backends.distributed.engines import fully_shard, strategy_for
from tests.support import blobs, loader, make_trainer

BATCH = 16


class Net(L.LightningModule):
    """Three classes, so that the head does not split evenly over two ranks."""

    left_out = ()
    always_shards = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.head = nn.Linear(8, 32), nn.Linear(32, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(F.relu(self.middle(F.relu(self.first(x)))))

    def loss(self, x, y):
        return F.cross_entropy(self(x).float(), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is None:
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"first": ColwiseParallel(), "middle": RowwiseParallel()}
            parallelize_module(self, mesh["tensor_parallel"], plan)
            if not self.always_shards:
                return
        ignored = {self.get_parameter(name) for name in self.left_out}
        for module in self.first, self.middle, self:
            fully_shard(module, mesh=mesh["data_parallel"], ignored_params=ignored)


def rank_data(rank, batches):
    return blobs(batches * BATCH, seed=rank)


def local_state(trainer):
    """This rank's part of the weights, of any master copy, and of the optimizer's state."""
    optimizer = trainer.optimizers[0]
    masters = getattr(optimizer, "fp32_partitioned_groups_flat", [])
    optimizer = getattr(optimizer, "optimizer", optimizer)
    found = [
        *(getattr(p, "ds_tensor", p) for p in trainer.lightning_module.parameters()),
        *trainer.lightning_module.buffers(),
        *masters,
        *(p for group in optimizer.param_groups for p in group["params"]),
        *(value for state in optimizer.state.values() for value in state.values()),
    ]
    plain = [t.to_local() if isinstance(t, DTensor) else t for t in found]
    return [t.detach().flatten().tolist() for t in plain]


@dataclass
class Seen:
    """``states`` has the local state after each batch; ``layers`` the norms of sampled steps."""

    steps: list = field(default_factory=list)
    layers: list = field(default_factory=list)
    states: list = field(default_factory=list)
    weights: object = None
    baseline: float | None = None
    summary: object = None
    findings: list = field(default_factory=list)
    error: Exception | None = None

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding.is_alarm]

    @property
    def rules(self):
        return [finding.rule for finding in self.alarms]


class LayerProbe(Probe):
    def before_update(self, update):
        self.layers.append(update.norms)


class Spy(DebugCallback):
    def __init__(self):
        super().__init__()
        self.seen = Seen()

    def probes(self, fit):
        probe = LayerProbe(fit)
        probe.layers = self.seen.layers
        return [probe]

    def begin(self, monitor):
        self.monitor = monitor

    def record_step(self, index, step):
        self.seen.steps.append(step)


class States(L.Callback):
    def __init__(self, states):
        self.states = states

    def on_train_batch_end(self, trainer, *args):
        self.states.append(local_state(trainer))


def train(
    engine,
    model=Net,
    callbacks=nnd.default_callbacks,
    batches=12,
    data=None,
    validate=False,
    strategy=None,
    **options,
):
    """Runs on each rank. ``model``, ``callbacks`` and ``data`` build what they name."""
    module, spy, checks = model(), Spy(), callbacks()
    seen = spy.seen
    replica = dist.get_rank() // (2 if engine == "tp" else 1)
    trainer = make_trainer(
        [*([spy] if checks else []), *checks, States(seen.states)],
        **{"max_epochs": 1, "use_distributed_sampler": False, **options},
        devices=dist.get_world_size(),
        strategy=strategy_for(engine, **strategy or {}),
    )
    L.seed_everything(0, verbose=False)
    source = data() if data else loader(*rank_data(replica, batches))
    try:
        trainer.fit(module, source, loader(*blobs(32, seed=9)) if validate else None)
    except nnd.NNDebugError as error:
        seen.error = error
    seen.findings = list(nnd.findings(trainer)) if checks else []
    if checks:
        seen.summary, seen.weights = spy.monitor.summary, spy.monitor.facts.get(Weights)
        seen.baseline = spy.monitor.facts[Baseline].loss
    return seen
