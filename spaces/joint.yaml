# What is the best recipe over rate, step sizes, r, placement and loss weights together?
name: joint
design: optimize
vary:
  lr: {low: 1e-4, high: 1e-3, log: true}
  milestones: [{low: 10, high: 40}, {low: 45, high: 80}]
  r: [2, 4, 8, 16]
  placement:
    one: [conv4_6]
    three: [conv3_4, conv4_5, conv4_6]
    five: [conv3_3, conv3_4, conv4_4, conv4_5, conv4_6]
  alpha: {low: 0.25, high: 4, log: true}
  beta: {low: 5e-5, high: 5e-3, log: true}
  gamma: {low: 0.25, high: 4, log: true}
budget: {trials: 52} # 40 to search, and 12 to confirm.
confirm: {top: 3, seeds: 3}
