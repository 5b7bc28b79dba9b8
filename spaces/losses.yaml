# How much should cross-entropy (alpha), centre loss (beta) and WRT (gamma) each weigh?
name: losses
design: one_at_a_time
vary:
  alpha: [0.5, 1, 2]
  beta: [0, 0.0001, 0.0005, 0.002]
  gamma: [0, 0.5, 1, 2]
seeds: 3
