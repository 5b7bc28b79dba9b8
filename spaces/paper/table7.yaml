# The paper's Table 7. Which learning rate?
name: table7
design: rows
rows:
  lr 0.0001: {lr: 0.0001}
  lr 0.00025: {lr: 0.00025}
  lr 0.0003: {lr: 0.0003}
  lr 0.00035: {lr: 0.00035}
  lr 0.0005: {lr: 0.0005}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 7
published:
  lr 0.0001: {mAP: 78.44, mPSO: 41.98, Rank1: 96.07}
  lr 0.00025: {mAP: 79.17, mPSO: 42.78, Rank1: 96.66}
  lr 0.0003: {mAP: 79.94, mPSO: 42.54, Rank1: 96.60}
  lr 0.00035: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
  lr 0.0005: {mAP: 77.50, mPSO: 38.01, Rank1: 95.89}
