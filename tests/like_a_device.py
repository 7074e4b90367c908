"""Makes a fit on a CPU go the way that it would on a GPU, and counts what would wait for one."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_nndebug.backends import norms
from lightning_nndebug.core.meter import StepMeter
from lightning_nndebug.core.undo import on_device

_READS = "item", "tolist", "numpy", "equal", "cpu", "__bool__", "__float__", "__int__"


class Device:
    """A copy that does not block holds garbage until the host has waited for an event after it.

    Attributes:
        reads: How many calls would have waited for all that the device has been given.
        waits: For each wait for an event, how many backward passes had been queued behind it.
        on_read: Called with each such read.
    """

    def __init__(self):
        self.reads, self.waits, self.backwards = 0, [], 0
        self.on_read = lambda: None
        self.in_flight, self.on_host = [], WeakIdKeyDictionary()

    def patches(self):
        device, to, backward = self, Tensor.to, Tensor.backward

        class Event:
            def record(self, stream):
                self.copies, device.in_flight = device.in_flight, []
                self.backwards = device.backwards

            def synchronize(self):
                device.waits.append(device.backwards - self.backwards)
                for target, values in self.copies:
                    target.copy_(values)

        def move(tensor, *args, **kwargs):
            if args != ("cpu",) or not kwargs.get("non_blocking"):
                return to(tensor, *args, **kwargs)
            target = torch.full_like(tensor, 12345.0)
            self.in_flight.append((target, tensor.clone()))
            self.on_host[target] = True
            return target

        def count_backward(*args, **kwargs):
            self.backwards += 1
            return backward(*args, **kwargs)

        def counted(method):
            def read(tensor, *args, **kwargs):
                if tensor not in self.on_host:
                    self.reads += 1
                    self.on_read()
                return method(tensor, *args, **kwargs)

            return read

        reads = {name: counted(getattr(Tensor, name)) for name in _READS}
        methods = patch.multiple(Tensor, to=move, backward=count_backward, **reads)
        return methods, patch.object(torch.cpu, "Event", Event)


@contextmanager
def like_a_device():
    device, build = Device(), StepMeter.__init__

    def build_meter(meter, *args):
        build(meter, *args)
        meter.is_on_host = False

    methods, events = device.patches()
    with (
        methods,
        events,
        patch.object(StepMeter, "__init__", build_meter),
        patch.object(norms, "plan_bundles", lambda tensors: []),
        patch.object(on_device, "SKIPPING_DEVICES", {"cpu"}),
    ):
        yield device
