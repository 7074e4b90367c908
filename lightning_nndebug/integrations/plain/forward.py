"""The forward pass of a hand-written loop, which says neither where it begins nor what it is."""

from typing import Any

import torch
from torch import nn

from lightning_nndebug.core.forward import ForwardPass


class TrainingPass(ForwardPass):
    """Looks away from an evaluation that the loop runs in the middle of a batch."""

    def is_live(self) -> bool:
        if not torch.is_grad_enabled():
            root = self.names.root
            parts = root.values() if type(root) is nn.ModuleDict else [root]
            if not any(part.training for part in parts):
                return False
        return super().is_live()

    def join(self, module: nn.Module, args: Any) -> None:
        """Catch up with a module whose call had begun before this pass was entered."""
        self.enter_module(module, args)
