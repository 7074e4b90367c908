"""Files that released code wrote, one folder per format version. They are never written again.

Each has a record, a capture and a checkpoint. Commit c82f38c wrote ``version_1``.

When a format gets a new version, run ``python -m tests.stored.run tests/stored/version_<n>``.
"""
