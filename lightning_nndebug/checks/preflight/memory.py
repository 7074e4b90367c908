"""Does the start of a sequence reach the output at all?"""

from torch import Tensor

from lightning_nndebug.backends.batch import map_tensors, tensors
from lightning_nndebug.checks.preflight.perturb import Experiment

_SHORTEST = 16
_ROUNDING = 3e-7


def find_forgotten_start(experiment: Experiment) -> int | None:
    """The length of the sequences, if exchanging their first eighth leaves the output as it was."""
    length = max((t.shape[1] for t in tensors(experiment.batch) if t.ndim > 1), default=0)
    if length < _SHORTEST or experiment.samples is None:
        return None

    def exchange_start(tensor: Tensor) -> Tensor:
        if tensor.ndim > 1 and tensor.shape[1] == length:
            tensor = tensor.clone()
            tensor[:, : length // 8] = tensor[:, : length // 8].roll(1, 0)
        return tensor

    variant = map_tensors(experiment.batch, exchange_start)
    if all(map(Tensor.equal, tensors(variant), tensors(experiment.batch))):
        return None  # Padding on the left.
    before, after = experiment.outputs[-1].value, experiment.run(variant)[1][-1].value
    is_forgotten = before.shape == after.shape and (
        (after - before).abs().max() < _ROUNDING * before.abs().max()
    )
    return length if is_forgotten else None
