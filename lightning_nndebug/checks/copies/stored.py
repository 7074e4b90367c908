"""Puts fingerprints into a checkpoint, and compares them when a fit resumes from it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import fingerprint, thin
from lightning_nndebug.checks.copies.rules import Stored
from lightning_nndebug.core.events import Load, Save
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.names import clean_name

_MOST_TENSORS, _VALUES_HASHED = 64, 64


class StoredProbe(Probe):
    """Sharded weights are left out: a save may gather them, and a resume share them out anew."""

    makes = (Stored,)
    has_cadence = False

    def _trained(self) -> dict[str, Tensor]:
        fit = self.fit
        held = fit.trained_ids()
        return {
            name: p
            for name, p in fit.parameters.items()
            if id(p) in held and not (is_lazy(p) or fit.backend.is_sharded(p))
            if type(p.data) is Tensor and not p.is_sparse
        }

    def _state(self, names: list[str] | None = None) -> dict[str, Any]:
        trained = self._trained()
        names = names or list(trained)[:: len(trained) // _MOST_TENSORS + 1]
        # Hashed in 16 bits, so that a resume in another precision finds them equal.
        values = {n: thin(trained[n].detach(), _VALUES_HASHED) for n in names if n in trained}
        return {
            "version": 1,
            "weights": {
                n: fingerprint(v.real.to(torch.bfloat16)) for n, v in values.items() if v.numel()
            },
            "moments": [bool(getattr(each, "state", None)) for each in self.fit.optimizers],
            "schedules": [getattr(each, "last_epoch", 0) for each, *_ in self.fit.schedulers()],
        }

    def on_save(self, save: Save) -> dict[str, Any]:
        if save.checkpoint is None:
            return {}
        self._read(save.checkpoint)
        return self._state() if "optimizer_states" in save.checkpoint else {}

    def _read(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint.get("state_dict")
        if not isinstance(saved, Mapping):
            return
        # By memory too, since a tied or a renamed tensor may be stored under another name.
        dense = (t for t in saved.values() if type(t) is Tensor and not t.is_sparse)
        places, names = {t.data_ptr() for t in dense}, set(map(clean_name, saved))
        trained = self._trained()
        absent = [n for n, p in trained.items() if n not in names and p.data_ptr() not in places]
        # What was copied under new names shows only by its shape.
        others = {t.shape for n, t in saved.items() if isinstance(t, Tensor) and n not in trained}
        is_renamed = len(absent) == len(trained) and all(trained[n].shape in others for n in absent)
        self.facts[Stored].unsaved = [] if is_renamed else absent
        self.facts.touch(Stored)

    def on_load(self, load: Load) -> None:
        then, stored = load.state, self.facts[Stored]
        if self.run.tracks and self.run.tracks[0].count:  # Its losses can be compared.
            self.facts.touch(Stored)
        if not then:
            return
        now, tracks = self._state(list(then["weights"])), self.run.tracks
        stored.lost = [n for n, value in now["weights"].items() if then["weights"][n] != value]
        moments = zip(tracks, then["moments"], now["moments"], strict=False)
        stored.lost_moments = [track.kind for track, had, has in moments if had and not has]
        schedules = zip(self.fit.schedulers(), then["schedules"], now["schedules"], strict=False)
        stored.restarted = [type(each[0]).__name__ for each, was, at in schedules if at <= 0 < was]
        self.facts.touch(Stored)
