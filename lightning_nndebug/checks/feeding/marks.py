"""What tells one batch from another when it comes again."""

from lightning_nndebug.backends.batch import fingerprint, telling_labels
from lightning_nndebug.core.events import Batch


def mark_of(batch: Batch) -> str | None:
    """The labels where those tell batches apart, since augmentation changes the inputs."""
    return fingerprint(telling_labels(batch.data) or batch.data)
