"""Which folder a run's files go to, what they are called, and how to find them again.

======================  ==============================================
TensorBoard or CSV      ``<log_dir>/nndebug/``
No logger               ``<default_root_dir>/nndebug/``
Another logger          ``<save_dir>/nndebug/<run id>/``
MLflow's file store     ``nndebug/<run id>/``, beside the store
======================  ==============================================
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from lightning_nndebug.errors import InputError
from lightning_nndebug.storage.drafts import remove_abandoned
from lightning_nndebug.storage.location import Location, children, modified

FOLDER = "nndebug"
_LATEST_REPORT = "report.html"
_DEEPEST_RUN = 6  # As in Hydra's <date>/<time>/<job>/lightning_logs/<version>/nndebug.


def beside(store: Path) -> Path:
    """The folder that holds ``store``. ``Path.parent`` would give ``.`` for ``.`` itself."""
    return Path(os.path.normpath(store / ".."))


def numbered(folder: Location, prefix: str, suffix: str = "") -> dict[int, Location]:
    """The entries such as ``record-0001.jsonl``, by their number."""
    found = [entry for entry in children(folder, prefix) if entry.name.endswith(suffix)]
    middles = {entry.name.removeprefix(prefix).removesuffix(suffix): entry for entry in found}
    return {int(middle): entry for middle, entry in middles.items() if middle.isdecimal()}


def _records(folder: Location) -> dict[int, Location]:
    return numbered(folder, "record-", ".jsonl")


def _latest_record(folder: Location) -> Location | None:
    records = _records(folder)
    return records[max(records)] if records else None


def _own_report(record: Location) -> Location:
    return record.parent / f"{os.path.splitext(record.name)[0]}.report.html"


def report_of(record: Location) -> Location:
    """``report.html`` for a folder's latest fit. An earlier one's is named after its record."""
    is_latest = _latest_record(record.parent) == record
    return record.parent / _LATEST_REPORT if is_latest else _own_report(record)


def new_record(folder: Location) -> Location:
    """An empty file that no other fit has. The fit before gives up the name ``report.html``."""
    folder.mkdir(parents=True, exist_ok=True)
    records = _records(folder)
    highest = max(records, default=0)
    if records and not (kept := _own_report(records[highest])).exists():
        with suppress(FileNotFoundError):
            (folder / _LATEST_REPORT).rename(kept)  # type: ignore[arg-type]
    # After the highest, not into a gap: the highest number is the latest fit.
    for number in count(highest + 1):
        with suppress(FileExistsError):
            (record := folder / f"record-{number:04}.jsonl").touch(exist_ok=False)
            return record
    raise AssertionError


def new_folder(parent: Location, names: Iterable[str]) -> Location:
    """The first of these that is free. On a disk, two fits at once cannot get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        folder = parent / name
        if isinstance(folder, Path):
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
        elif not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            return folder
    raise AssertionError


def clear_drafts(folder: Location) -> None:
    """Of this run and of its neighbours, since a job that is restarted gets a new folder."""
    if not isinstance(folder, Path):  # An upload needs no draft.
        return
    related: list[Location] = [folder]
    if folder.name != FOLDER:
        related = [folder.parent, *children(folder.parent)]
    elif folder.parent.name.startswith("version_"):
        related = [version / FOLDER for version in children(folder.parent.parent, "version_")]
    for each in related:
        remove_abandoned(each)


def _folders_of_mlflow_runs(store: Location) -> list[Location]:
    """``trainer.log_dir`` is the store, which has a folder per experiment and one per run in it."""
    if not isinstance(store, Path):
        return []
    ids = {run.parent.name for run in store.glob("*/*/meta.yaml")}
    return [folder for folder in children(beside(store) / FOLDER) if folder.name in ids]


def _latest_records(folders: list[Location]) -> list[Location]:
    return _in_order(record for record in map(_latest_record, folders) if record is not None)


def _in_order(records: Iterable[Location]) -> list[Location]:
    """By name, with ``version_10`` after ``version_9``."""
    return sorted(records, key=lambda r: re.sub(r"\d+", lambda n: n[0].zfill(20), str(r)))


def own_records(place: Location) -> list[Location]:
    """The latest record of a log folder or an ``nndebug`` folder; a tracker's has one per run."""
    ours = place / FOLDER
    return (
        _latest_records([ours, *children(ours)])
        or _latest_records([place, *(children(place) if place.name == FOLDER else ())])
        or _latest_records(_folders_of_mlflow_runs(place))
    )


def records_below(place: Location, every_fit: bool = False) -> list[Location]:
    """The latest record of each run under this folder, or all of them."""
    folders, level = [place, *_folders_of_mlflow_runs(place)], [place]
    for _ in range(_DEEPEST_RUN):
        inner = (child for folder in level for child in children(folder))
        level = [child for child in inner if not child.name.startswith(".") and child.is_dir()]
        folders += level
    # A link such as `latest` leads to a run that is there under its own name too.
    real = {f.resolve() if isinstance(f, Path) else f: f for f in sorted(folders, key=_is_direct)}
    if not every_fit:
        return _latest_records(list(real.values()))
    return _in_order(record for folder in real.values() for record in _records(folder).values())


def _is_direct(folder: Location) -> bool:
    return not (isinstance(folder, Path) and any(p.is_symlink() for p in (folder, *folder.parents)))


def _newest(records: list[Location]) -> Location:
    return max(records, key=modified) if len(records) > 1 else records[0]


def find_record(place: Location) -> Location:
    """The file itself, or the record of the latest fit in a log folder or an ``nndebug`` folder."""
    if not place.is_dir():
        return place
    if records := own_records(place):
        return _newest(records)
    if not (records := records_below(place)):
        raise InputError(f"{place} holds no run record (nndebug/record-*.jsonl)")
    newest = _newest(records).parent
    newest = newest.parent if newest.name == FOLDER else newest
    raise InputError(f"{place} is not one run's folder; the latest run in it is {newest}")
