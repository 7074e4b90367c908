"""Takes a capture from a running fit, and puts one back into a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64_hexdigest

from lightning_nndebug.backends.buffers import named_buffers, set_buffers
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.run import Step
from lightning_nndebug.core.undo.window import Window
from lightning_nndebug.errors import InputError
from lightning_nndebug.forensics.capture import Capture
from lightning_nndebug.forensics.encoding import Encoder
from lightning_nndebug.names import some

_ROOM_FOR_CONSTANTS = 2**25
_SMALL_BUFFER = 2**20
_DIGEST_ELEMENTS = 256


def take(kind: str, fit: Fit, window: Window, index: int, step: Step) -> Capture:
    """The state before the window. Call it before the update; nothing is copied yet."""
    capture = Capture(kind, step.step, step.loss, step.norm, index, window.batches)
    capture.evaluating = [name for name, module in fit.modules.items() if not module.training]
    capture.settings = {
        "model": type(fit.model).__name__,
        "optimizers": [type(optimizer).__name__ for optimizer in fit.optimizers],
        "device": fit.device.type,
        "rank": fit.backend.rank,
        "world_size": fit.backend.world_size,
        "loss_factor": fit.loss_factor,
    }
    loop = fit.describe_for_replay()
    capture.settings |= loop.settings
    if loop.hyperparameters is None:
        capture.left_out.append("the hyperparameters (saved with logger=False)")
    else:
        kept = {name: value for name, value in loop.hyperparameters.items() if _can_store(value)}
        argument = loop.argument
        capture.hyperparameters = kept if argument is None else {argument[0]: argument[1](kept)}
    if not window.is_whole:
        capture.left_out.append("the window's first batches (too large)")
    if fit.backend.cannot_copy:
        capture.left_out.append(f"the weights ({fit.backend.cannot_copy})")
        return capture
    for name, parameter in fit.parameters.items():
        if not is_lazy(parameter):
            trainable = loop.toggled.get(parameter, parameter.requires_grad)
            (capture.weights if trainable else capture.frozen_weights)[name] = parameter
    capture.buffers = dict(named_buffers(fit.modules))
    earlier = window.buffers.by_name()
    _leave_out_constants(capture, earlier)
    capture.buffers |= {name: value for name, value in earlier.items() if name in capture.buffers}
    name_of = fit.names.of_parameter
    for optimizer in fit.optimizers:
        groups = [
            {**group, "params": [name_of[id(p)] for p in group["params"] if id(p) in name_of]}
            for group in optimizer.param_groups
        ]
        capture.optimizer_groups.append(groups)
        state = {name_of[id(p)]: held for p, held in optimizer.state.items() if id(p) in name_of}
        capture.optimizer_state.append(state)
    return capture


def _leave_out_constants(capture: Capture, earlier: Mapping[str, Tensor]) -> None:
    """Put digests in place of a large frozen base, which the user has on disk already.

    There is always room for as much as is trained, since a moving average of the weights is frozen
    too and exists nowhere else.
    """
    room = _ROOM_FOR_CONSTANTS + sum(map(_size, capture.weights.values()))
    constants = [(capture.frozen_weights, name) for name in capture.frozen_weights]
    constants += [
        (capture.buffers, name)
        for name, buffer in capture.buffers.items()
        if _size(buffer) > _SMALL_BUFFER and (name not in earlier or earlier[name].equal(buffer))
    ]
    for table, name in sorted(constants, key=lambda pair: _size(pair[0][pair[1]])):
        room -= _size(table[name])
        if room < 0:
            capture.digests[name] = _digest(table.pop(name))


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _digest(tensor: Tensor) -> str:
    """Tells trained weights from freshly drawn ones. Empty for a kind that cannot be sampled."""
    try:
        positions = torch.linspace(0, tensor.numel() - 1, _DIGEST_ELEMENTS, dtype=torch.float64)
        indices = torch.unravel_index(positions.long().to(tensor.device), tensor.shape)
        return xxh3_64_hexdigest(tensor.detach()[indices].cpu().double().numpy().tobytes())
    except Exception:  # Quantized and sparse tensors each lack some of these operations.
        return ""


def unlike_the_run(capture: Capture, fit: Fit) -> list[str]:
    """The tensors that the capture lacks, and that this model has with other values."""
    held = dict(named_buffers(fit.modules)) | fit.parameters
    digests = capture.digests.items()
    return [name for name, digest in digests if name in held and _digest(held[name]) != digest]


def _can_store(value: Any) -> bool:
    encoder = Encoder("")
    encoder.encode(value)
    return not encoder.lost


def restore(capture: Capture, fit: Fit) -> None:
    """Put the captured state into this fit's model and optimizers.

    Raises:
        InputError: If the model is not the one that was captured.
    """
    _restore_weights(capture, fit.parameters)
    set_buffers(fit.model, capture.buffers)
    for name, module in fit.modules.items():
        module.training = name not in capture.evaluating
    own, captured = len(fit.optimizers), len(capture.settings["optimizers"])
    if own != captured:
        raise InputError(f"the model has {own} optimizers, and the capture {captured}")
    # By name, since a fine-tuning callback may have added groups that a fresh model lacks.
    for optimizer, groups in zip(fit.optimizers, capture.optimizer_groups, strict=False):
        optimizer.param_groups = [
            {**optimizer.defaults, **group, "params": [fit.parameters[n] for n in group["params"]]}
            for group in groups
        ]
    for optimizer, state in zip(fit.optimizers, capture.optimizer_state, strict=False):
        optimizer.state.update({fit.parameters[name]: held for name, held in state.items()})
    fit.refresh()


def _restore_weights(capture: Capture, parameters: Mapping[str, nn.Parameter]) -> None:
    stored: dict[str, Tensor] = capture.weights | capture.frozen_weights
    grouped = [n for groups in capture.optimizer_groups for g in groups for n in g["params"]]
    if missing := [name for name in dict.fromkeys([*stored, *grouped]) if name not in parameters]:
        raise InputError(f"the model lacks the captured parameters {some(missing)}")
    known = stored.keys() | capture.digests.keys()
    extra = [name for name, p in parameters.items() if name not in known and not is_lazy(p)]
    if extra and not any("weights" in part for part in capture.left_out):
        raise InputError(f"the capture lacks the model's parameters {some(extra)}")
    for name in capture.digests.keys() & parameters.keys():
        parameters[name].requires_grad = False
    with torch.no_grad():
        for name, value in stored.items():
            parameter = parameters[name]
            if isinstance(parameter, nn.UninitializedParameter):
                parameter.materialize(value.shape)
            if parameter.shape != value.shape:
                raise InputError(
                    f"{name} has the shape {tuple(parameter.shape)} in the model and "
                    f"{tuple(value.shape)} in the capture"
                )
            parameter.data = value
            parameter.requires_grad = name in capture.weights
