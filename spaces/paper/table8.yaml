# The paper's Table 8. How many epochs, and which step sizes?
name: table8
design: rows
rows:
  70 epochs [10,50]: {epochs: 70, milestones: [10, 50]}
  70 epochs [10,30]: {epochs: 70, milestones: [10, 30]}
  90 epochs [10,50]: {epochs: 90, milestones: [10, 50]}
  90 epochs [20,50]: {epochs: 90, milestones: [20, 50]}
  120 epochs [20,50]: {epochs: 120, milestones: [20, 50]}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 8
published:
  70 epochs [10,50]: {mAP: 78.31, mPSO: 42.85, Rank1: 95.83}
  70 epochs [10,30]: {mAP: 79.86, mPSO: 42.80, Rank1: 96.90}
  90 epochs [10,50]: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
  90 epochs [20,50]: {mAP: 79.19, mPSO: 43.95, Rank1: 96.31}
  120 epochs [20,50]: {mAP: 80.20, mPSO: 43.26, Rank1: 96.42}
