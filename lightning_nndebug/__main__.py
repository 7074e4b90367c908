"""``python -m lightning_nndebug``, the same as ``nndebug``."""

from lightning_nndebug.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
