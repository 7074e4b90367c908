# For fine-tuning adapters. A frozen base and adapters that start at zero need no setting.
trainer:
  callbacks+:
    - class_path: lightning_nndebug.DebugSuite
      init_args:
        thresholds:
          # Each step of the pre-flight runs the whole base model.
          overfit_samples: 4
          overfit_steps: 50
    # Saves the adapters at the start and the end, so that `nndebug diff` shows which ones moved.
    - class_path: lightning_nndebug.WeightDeltaCheck
      init_args:
        save_weights: true
