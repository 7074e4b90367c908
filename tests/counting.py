"""Counts how often a model's own Python is entered."""

from functools import wraps
from inspect import getmembers, isfunction

import torch
from lightning.pytorch.core.hooks import DataHooks, ModelHooks

HOOKS = [
    *(
        name
        for kind in (ModelHooks, DataHooks)
        for name, _ in getmembers(kind, isfunction)
        if name.startswith("on_")
    ),
    *("training_step", "validation_step", "configure_optimizers", "backward", "lr_scheduler_step"),
]


def count_calls(model):
    """Returns a function that gives the counts of Lightning's hooks and of each layer's hook.

    They are tensors, which compiled code can count in. A copy of the model would count there too.
    """
    counts = {}

    def counter(name):
        count = counts[name] = torch.zeros((), dtype=torch.long)

        def add(*args):
            count.add_(1)

        return add

    def counted(method, add):
        @wraps(method)
        def call(*args, **kwargs):
            add()
            return method(*args, **kwargs)

        return call

    kind = type(model)
    # Lightning takes a method that is overridden for one that the user wants called.
    wanted = [
        name
        for name in HOOKS
        if name.startswith("on_train")
        or not getattr(kind, name).__module__.startswith("lightning.")
    ]
    methods = {name: counted(getattr(kind, name), counter(name)) for name in wanted}
    model.__class__ = type(kind.__name__, (kind,), methods)
    for name, module in model.named_modules():
        if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            module.register_forward_hook(counter(f"layer {name}"))
    return lambda: {name: count.item() for name, count in counts.items()}
