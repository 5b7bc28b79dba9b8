# Which parts of the recipe would be missed?
name: parts
design: leave_one_out
rows:
  attention: {attention: none}
  centre loss: {beta: 0}
  WRT: {metric_loss: none}
  label smoothing: {label_smoothing: 0}
  warm-up: {warmup_epochs: 0}
  erasing: {erasing: 0}
seeds: 3
