"""Rules on how parameters and gradients are connected to the optimizer."""

from lightning_nndebug.core.run import History
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.rule import counted, place, rule, some
from lightning_nndebug.thresholds import Thresholds


@rule("unregistered-parameter", "optimizer", ("wiring",), reads=("graph",), min_steps=2)
def unregistered_parameter(history: History, limits: Thresholds) -> Finding | None:
    """Weights take part in training but are unknown to ``parameters()``.

    Evidence:
        A plain attribute, list or dict holds a tensor that receives a gradient and is in no
        optimizer; or a module that is not part of the model is called in the forward pass.

    Fix:
        Use ``nn.ModuleList``, ``nn.ModuleDict`` and ``nn.Parameter``, and build every layer in
        ``__init__``.

    False alarms:
        A fixed network that is hidden in a list on purpose but was not frozen.
    """
    assert history.wiring is not None
    hidden = history.heeded(history.wiring.unregistered)
    if hidden:
        return Finding(
            where=hidden[0],
            message=f"Weights in {some(hidden)} receive gradients but are not registered, so they "
            "are not trained, not saved and not moved to the device.",
            fix="Hold layers in nn.ModuleList or nn.ModuleDict, and make nn.Parameter(...) the "
            "last thing that you do to a tensor.",
            evidence={"attributes": hidden},
        )
    for where in history.heeded(history.graph.foreign) if history.age >= 2 else ():
        kind = history.graph.foreign[where]
        return Finding(
            where=where or None,
            message=f"The forward pass calls a trainable {kind} that is not part of the model.",
            fix="Build the layer once, in __init__, and assign it to an attribute.",
            evidence={"type": kind},
        )
    return None


@rule(
    "not-in-optimizer",
    "optimizer",
    ("wiring", "arrivals"),
    min_steps=2,
    explains=("weights-frozen",),
    provisional=True,
    disproved=lambda history, _: bool(history.wiring and history.wiring.updated_by_hand),
)
def not_in_optimizer(history: History, limits: Thresholds) -> Finding | None:
    """Trainable parameters receive gradients but belong to no optimizer.

    Evidence:
        The identity of each parameter against those in the optimizers' groups.

    Fix:
        Pass ``self.parameters()``, and replace or add layers before ``configure_optimizers``
        runs, in ``__init__`` or ``setup``.

    False alarms:
        Parameters that you update by hand, until they are seen to change, and layers that you
        freeze by leaving them out. So it is an error only if the optimizer holds tensors that have
        been replaced. A module in eval mode that is left out whole, such as a perceptual loss, is
        information only.
    """
    wiring = history.wiring
    assert wiring is not None
    names = history.heeded(
        name
        for name, p in wiring.parameters.items()
        if p.trainable and not p.in_optimizer and name in history.arrivals.received
    )
    # In 16 bits, a gain may stay as it is while all around it moves.
    names = [name for name in names if name not in wiring.updated_by_hand]
    if len(names) <= len(wiring.updated_by_hand):
        return None
    # Eval mode shows intent only where the rest of the model is not in it too.
    trained_in_eval = any(p.in_optimizer and p.in_eval for p in wiring.parameters.values())
    forgotten = [name for name in names if trained_in_eval or not wiring.parameters[name].in_eval]
    names = forgotten or names
    replaced = (
        f" The optimizer holds {counted(wiring.stale, 'tensor')} that the model no longer has, so "
        "they were probably replaced after it was built."
    )
    return Finding(
        severity=("error" if wiring.stale else "warning") if forgotten else "info",
        where=place(names),
        message=f"No optimizer holds {counted(len(names), 'trainable tensor')} ({some(names)}). "
        f"They receive gradients and never change.{replaced if wiring.stale else ''}",
        fix="Replace layers in __init__ or setup, before configure_optimizers runs."
        if wiring.stale
        else "Give them to the optimizer, or call requires_grad_(False) if they should stay fixed.",
        evidence={"parameters": names[:20], "stale": wiring.stale},
    )


@rule(
    "gradients-not-zeroed",
    "optimizer",
    ("arrivals",),
    min_steps=4,
    explains=("lr-too-high", "exploding-gradient", "gradient-spike"),
)
def gradients_not_zeroed(history: History, limits: Thresholds) -> Finding | None:
    """Gradients are never cleared, so each step also applies all the earlier ones.

    Evidence:
        Between two steps of one optimizer, every backward found the old gradient still there.

    Fix:
        Call ``optimizer.zero_grad()`` once for each step of each optimizer.

    False alarms:
        None known. Accumulating over several batches before one step is not reported.
    """
    piled_up, received = history.arrivals.piled_up, history.arrivals.received
    names = history.heeded(name for name, count in piled_up.items() if count >= 3)
    if not names:
        return None
    is_partial = len(piled_up) < len(received)
    which = f" of {counted(len(names), 'tensor')} ({some(names)})" if is_partial else ""
    return Finding(
        severity="error",
        where=place(names) if is_partial else None,
        message=f"The gradients{which} were not cleared between {piled_up[names[0]]} pairs of "
        "steps, so they add up without end.",
        fix="Call zero_grad() on each optimizer, before each backward or after each step.",
        evidence={"parameters": names[:20], "steps": piled_up[names[0]]},
    )
