# Which learning rate?
name: lr
design: grid
vary:
  lr: [1e-4, 2e-4, 3.5e-4, 6e-4, 1e-3]
seeds: 3
