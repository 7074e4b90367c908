"""Rules on what the forward pass is allowed to see, and on the mode that it runs in."""

from lightning_nndebug.core.run import History
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import common_prefix, is_within, owner
from lightning_nndebug.rules.progress import INITIALISATION_ADVICE
from lightning_nndebug.rules.rule import counted, place, rule, some
from lightning_nndebug.thresholds import Thresholds


@rule("batch-mixing", "forward", ("batch_mixing",), explains=("no-gradient",))
def batch_mixing(history: History, limits: Thresholds) -> Finding | None:
    """One sample changes another sample's output.

    Evidence:
        In a replay of the first step, with noise and batch statistics held fixed, some outputs
        respond both to a change in one half of the samples and to a change in the other.

    Fix:
        Pass ``batch_first=True``, use ``permute`` and not ``view`` to swap axes, and check the
        ``dim`` of each softmax or mean.

    False alarms:
        A model that relates the samples of a batch on purpose. Mixup, CutMix, batch normalisation
        and losses over all pairs are recognised.
    """
    if history.batch_mixing is None:
        return None
    return Finding(
        where=history.batch_mixing.where,
        message="Changing one sample changes the output for other samples of the batch.",
        fix="Pass batch_first=True to recurrent and attention layers, swap axes with permute and "
        "not with view, and check the dim of every softmax, mean and norm.",
    )


@rule("future-leak", "forward", ("future_leak",), explains=("target-leak",))
def future_leak(history: History, limits: Thresholds) -> Finding | None:
    """A next-step model sees the value that it should predict.

    Evidence:
        The targets are the inputs shifted in time, and in a replay of the first step, changing one
        input changes the prediction of that very input.

    Fix:
        Pass a causal mask, pad convolutions on the left only, and shift the targets by one.

    False alarms:
        A causal model that is meant to copy its input, and a sequence autoencoder that has no
        sampled latent and only one lookup of the tokens.
    """
    leak = history.future_leak
    if leak is None:
        return None
    if leak.shift == 0:
        return Finding(
            where=leak.where,
            message="The model is causal, but the target at each position is the input at that "
            "same position, so it only has to copy.",
            fix="Shift by one: predict tokens[:, 1:] from tokens[:, :-1].",
            evidence={"shift": 0},
        )
    return Finding(
        where=leak.where,
        message="Changing a later input changes the prediction of that input, so the model reads "
        "its target. The loss will look excellent and generation will fail.",
        fix="Pass a causal mask that hides every later position, pad convolutions on the left "
        "only, and use no bidirectional layer or pooling over time.",
        evidence={"shift": leak.shift},
    )


@rule(
    "eval-mode",
    "forward",
    ("wiring", "arrivals"),
    reads=("graph", "validation_mode"),
    harms=False,
    explains=("overfitting", "labels-unrelated", "lr-too-low"),
)
def eval_mode(history: History, limits: Thresholds) -> Finding | None:
    """A model that is being trained is in eval mode, or dropout stays active in validation.

    Evidence:
        A module in eval mode holds dropout or batch normalisation, and most of its weights are
        being trained. Or a dropout call had ``training=True`` in the first validation batch.

    Fix:
        Call ``.train()`` after ``from_pretrained`` and after any evaluation of your own;
        ``Trainer.fit`` does not. Pass ``training=self.training`` to ``F.dropout``.

    False alarms:
        Dropout switched off through eval mode on purpose. Frozen modules, single frozen
        BatchNorm layers and several Monte Carlo draws for one input are recognised.
    """
    wiring, received = history.wiring, history.arrivals.received
    assert wiring is not None
    active = history.heeded(history.active_in_validation)
    if active:
        return Finding(
            where=common_prefix(active) or active[0] or None,
            message=f"Dropout or batch statistics stay active during validation, in "
            f"{some([name or 'the model itself' for name in active])}.",
            fix="Pass training=self.training to F.dropout, and do not call .train() in validation.",
            evidence={"layers": active},
        )
    idle = [*wiring.idle_layers, *history.graph.idle_dropout]
    for root in history.heeded(wiring.eval_roots):
        layers = [name for name in idle if is_within(name, root)]
        matrices = {
            n: p for n, p in wiring.parameters.items() if p.is_matrix and is_within(n, root)
        }
        trained = sum(p.size for n, p in matrices.items() if p.trainable and n in received)
        # Adapters on a frozen base, or a few unfrozen blocks, leave it in eval mode on purpose.
        if layers and trained > 0.5 * sum(p.size for p in matrices.values()):
            return Finding(
                where=root or common_prefix(layers),
                message=f"{root or 'The model'} is being trained in eval mode, which switches off "
                f"{counted(len(layers), 'dropout or BatchNorm layer')}: {some(layers)}.",
                fix="Call .train() after from_pretrained or after your own evaluation. "
                "Trainer.fit keeps the mode that it finds.",
                evidence={"layers": layers[:20], "trained_elements": trained},
            )
    return None


@rule(
    "symmetric-init",
    "forward",
    ("initial_weights", "wiring", "gradients", "graph"),
    min_steps=6,
    explains=(
        *("no-gradient", "dead-units", "activation-scale", "saturated-units", "weights-frozen"),
        *("vanishing-gradient", "exploding-gradient", "lr-too-high"),
    ),
)
def symmetric_init(history: History, limits: Thresholds) -> Finding | None:
    """All units of a hidden layer start with the same weights, so they learn the same thing.

    Evidence:
        The rows of a weight matrix are equal at the start. Rows of zeros, embeddings, output
        layers and hand-written ones count only if five updates later they are still equal.

    Fix:
        Use Xavier initialisation for tanh and sigmoid, and Kaiming for the ReLU family.

    False alarms:
        A trainable filter that starts as an average on purpose, so it is an error only if the rows
        stay equal. Zero-initialised heads, residual branches and LoRA matrices are recognised.
    """
    assert history.wiring is not None
    parameters, order, hidden = history.wiring.parameters, history.graph.order, history.graph.hidden
    layers = {owner(name) for name, p in parameters.items() if p.is_matrix}
    last = max(layers & order.keys(), key=order.__getitem__, default=None)
    alike = [
        name
        for name, seen in history.uniform.items()
        if name in parameters and parameters[name].is_matrix and parameters[name].in_optimizer
        if not seen.rows_are_units or (owner(name) in order and owner(name) != last)
        if not (name in history.starved and history.starved[name].is_none)
        if seen.persists or (seen.is_nonzero and seen.rows_are_units and owner(name) in hidden)
    ]
    alike = sorted(history.heeded(alike), key=lambda name: order.get(owner(name), 0))
    if not alike:
        return None
    value = history.uniform[alike[0]].value
    return Finding(
        severity="error" if any(history.uniform[name].persists for name in alike) else "warning",
        where=place(alike),
        message=f"Every unit starts with the same weights ({value:.3g}, ...) in {some(alike)}. "
        "Equal units get equal gradients, so each such layer acts as a single unit.",
        fix=f"{INITIALISATION_ADVICE}.",
        evidence={"parameters": alike[:20], "value": value},
    )
