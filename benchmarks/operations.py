"""The suite's tensor operations and nothing else: no statistics, history, rules or output.

A goal that this misses is out of reach without measuring less.
"""

import lightning as L
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from lightning_nndebug.backends.batch import thin, to_host
from lightning_nndebug.backends.norms import GradientReader, norms_of
from lightning_nndebug.checks.activations.probes import MOST_LAYERS, SAMPLED_ELEMENTS
from lightning_nndebug.checks.parameters.weights import sampled_per_tensor
from lightning_nndebug.core.model import has_matrix, is_layer
from lightning_nndebug.names import spread_evenly


class Operations(L.Callback):
    def __init__(self, every_n_steps):
        self.every_n_steps = every_n_steps

    def on_train_start(self, trainer, module):
        parameters = [p for p in module.parameters() if p.requires_grad]
        self.reader = GradientReader(parameters)
        most = sampled_per_tensor(len(parameters))
        self.views = [thin(p.detach(), most) for p in parameters]
        self.weights = [p.detach() for p in parameters if p.numel() > most]
        norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]
        self.statistics = [s for m in norms for s in (m.running_mean, m.running_var)]
        self.counts = [m.num_batches_tracked for m in norms]
        layers = [m for m in module.modules() if is_layer(m)]
        kinds = nn.BatchNorm2d | nn.LayerNorm | nn.ReLU
        layers = [m for m in layers if has_matrix(m) or isinstance(m, kinds)]
        self.layers = set(spread_evenly(layers, MOST_LAYERS))
        self.rectifiers = {m for m in layers if isinstance(m, nn.ReLU)}

    def on_train_batch_start(self, trainer, *args):
        self.kept = [torch.default_generator.get_state()]
        if self.counts:
            self.kept += torch.cat(self.statistics), torch.stack(self.counts)
        self.is_sampled = (trainer.global_step + 1) % self.every_n_steps == 0
        if self.is_sampled:
            self.peaks, self.hook = [], register_module_forward_hook(self.see)

    def see(self, module, args, output):
        if module in self.layers:
            self.kept.append(thin(output.detach(), SAMPLED_ELEMENTS).clone())
        if module in self.rectifiers:
            self.peaks.append(output.detach().amax([0, *range(2, output.ndim)]))

    def on_before_backward(self, trainer, module, loss):
        self.loss = loss.detach()
        if self.is_sampled:
            self.hook.remove()

    def on_before_optimizer_step(self, *args):
        if self.is_sampled or not self.reader.total_norm([self.loss]):
            self.reader.read([self.loss])[1].tolist()
        if self.is_sampled:
            to_host(self.views)

    def on_train_batch_end(self, *args):
        if self.is_sampled:
            to_host(self.views + self.peaks)
            norms_of(self.weights)
