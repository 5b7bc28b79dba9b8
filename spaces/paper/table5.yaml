# The paper's Table 5. Which channel ratio r?
name: table5
design: rows
rows:
  r 1: {r: 1}
  r 2: {r: 2}
  r 4: {r: 4}
  r 8: {r: 8}
  r 16: {r: 16}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 5
published:
  r 1: {mAP: 79.28, mPSO: 41.53, Rank1: 96.62}
  r 2: {mAP: 78.49, mPSO: 40.77, Rank1: 96.31}
  r 4: {mAP: 78.29, mPSO: 40.35, Rank1: 96.20}
  r 8: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
  r 16: {mAP: 78.42, mPSO: 40.83, Rank1: 96.40}
