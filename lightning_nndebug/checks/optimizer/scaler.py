"""What only a hand-written loop can get wrong with its loss scaler."""

from dataclasses import dataclass

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding

# More than dividing by a few accumulated batches takes off the norm.
_CLEAR_CUT = 10
# A limit that was multiplied by the scale on purpose leaves more than one part in so many of it.
_FAR_UNDER_THE_SCALE = 20
# Dividing keeps the norm's variation from step to step. Clipping leaves under one part in so many.
_EVENED_OUT = 4


@dataclass
class ScalerUse(Fact):
    """The loss scale, if an optimizer came to its next step without an update of the scaler."""

    missing = "no optimizer step was taken"
    is_given = True

    stuck_at: float | None = None


@dataclass
class Unscaling(Fact):
    """The norm after backward and just before unscaling, as medians over the first steps."""

    missing = "too few finite steps followed watcher.loss()"
    is_given = True

    optimizer: int
    norm_before: float
    scaled_norm_after: float
    scale: float
    spread_before: float
    spread_after: float


@rule(
    "scaler-not-updated", "optimizer", "fact", needs=(ScalerUse,),
    explains=("non-finite", "weights-frozen"),
)  # fmt: skip
def scaler_not_updated(scaler: ScalerUse) -> Finding | None:
    """The loop never calls ``scaler.update()``.

    Evidence:
        An optimizer came to its next step with no update of the loss scaler since its last one.

    Fix:
        Call ``scaler.step(optimizer)`` for each optimizer, then ``scaler.update()`` once.

    False alarms:
        None known.
    """
    if scaler.stuck_at is None:
        return None
    return Finding(
        severity="error",
        message="scaler.update() was not called between two steps of the optimizer, so the loss "
        f"scale stays at {scaler.stuck_at:.0f} whatever overflows.",
        fix="End each step with scaler.step(optimizer) and then scaler.update().",
        evidence={"scale": scaler.stuck_at},
    )


@rule(
    "clipped-before-unscaling", "optimizer", "fact", needs=(Unscaling,),
    explains=("weights-frozen", "updates-rounded-away", "lr-too-low", "constant-clipping"),
)  # fmt: skip
def clipped_before_unscaling(seen: Unscaling) -> Finding | None:
    """Gradients are clipped while they still carry the loss scale.

    Evidence:
        In the first steps, the scaled gradients shrank over tenfold between backward and
        unscaling, to a norm that hardly varies and is far below the loss scale.

    Fix:
        Call ``scaler.unscale_(optimizer)`` before clipping.

    False alarms:
        None known. A limit that was multiplied by the scale, and gradients that are divided by a
        count of batches or tokens, are recognised.
    """
    limit, scale = seen.scaled_norm_after, seen.scale
    is_cut = seen.norm_before * scale > _CLEAR_CUT * limit and limit < scale / _FAR_UNDER_THE_SCALE
    if not is_cut or seen.spread_after > seen.spread_before / _EVENED_OUT:
        return None
    return Finding(
        severity="error",
        message=f"Gradients are clipped to a norm of {limit:.3g} while they are still scaled by "
        f"{scale:.0f}. The optimizer gets {limit / scale:.2g} where the true norm is "
        f"{seen.norm_before:.3g}.",
        fix="Call scaler.unscale_(optimizer) before clipping. fabric.clip_gradients and "
        "accelerator.clip_grad_norm_ do that for you.",
        evidence=vars(seen).copy(),
    )


LOOP_RULES = clipped_before_unscaling, scaler_not_updated
