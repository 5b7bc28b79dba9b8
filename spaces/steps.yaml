# When should the rate drop, and how long should training last?
# Schedules share their early epochs, so these twelve cost 420 epochs per seed rather than 1,120.
name: steps
design: grid
vary:
  epochs: [70, 90, 120]
  milestones: [[10, 30], [10, 50], [20, 50], [40, 70]]
seeds: 3
