# The paper's Table 4. How many non-local blocks?
name: table4
design: rows
rows:
  1 block: {placement: [conv4_6]}
  3 blocks: {placement: [conv3_4, conv4_5, conv4_6]}
  5 blocks: {placement: [conv3_3, conv3_4, conv4_4, conv4_5, conv4_6]}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 4
published:
  1 block: {mAP: 79.59, mPSO: 42.58, Rank1: 96.39}
  3 blocks: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
  5 blocks: {mAP: 79.90, mPSO: 42.83, Rank1: 96.69}
