# The default suite. The values are the defaults, spelt out to be edited.
#   python train.py fit --config configs/default.yaml    with LightningCLI
#   NNDEBUG=configs/default.yaml python train.py         with any other script
trainer:
  callbacks+: # The plus keeps the callbacks of earlier config files.
    - class_path: lightning_nndebug.DebugSuite
      init_args:
        every_n_steps: null # Densely at first, then every 50 steps.
        preflight: true
        ignore: [] # Rule ids, and names or patterns of layers: [data-wait, "teacher.*"]
        thresholds: # Any field of lightning_nndebug.Thresholds.
          max_dead_fraction: 0.5
          min_gradient: 1e-7
          max_gradient: 100
