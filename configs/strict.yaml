# Stops at the first error, for a CI job or a trial before a long run.
trainer:
  callbacks+:
    - class_path: lightning_nndebug.DebugSuite
    - class_path: lightning_nndebug.StopOnFinding
      init_args:
        # An error is a proof. With warning it also stops at what some do on purpose, such as a
        # detached layer or one that is in no optimizer.
        severity: error
    # The suite's guard would skip a NaN step and only warn.
    - class_path: lightning_nndebug.NonFiniteGuard
      init_args:
        action: raise
