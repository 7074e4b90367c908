# For a model that fills its device, on a long run.
trainer:
  callbacks+:
    - class_path: lightning_nndebug.DebugSuite
      init_args:
        # The gradient norm and the NaN guard still cover every step.
        every_n_steps: 500
        # It needs room for a second copy of the trainable weights and of their optimizer state.
        preflight: false
