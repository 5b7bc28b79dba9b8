# Does MDFE-Net gain from what stronger re-identification models use?
name: beyond
design: rows
rows:
  GeM pooling: {pooling: gem}
  cosine schedule: {schedule: cosine}
  SGD: {optimizer: sgd, lr: 0.01}
  AdamW: {optimizer: adamw, weight_decay: 0.05}
  softmax non-local: {nla_softmax: true}
  flip at test time: {flip_test: true} # Only scored again, never trained again.
  GeM + cosine + SGD + flip: {pooling: gem, schedule: cosine, optimizer: sgd, lr: 0.01, flip_test: true}
seeds: 3
