"""Files that released code wrote, one folder per format version. They are never written again.

When a format gets a new version, run ``python -m tests.stored.run tests/stored/version_<n>``.
"""
