# The paper's Table 3. What does each loss, and the non-local attention, add?
name: table3
design: cumulative
reference: baseline
rows:
  baseline: {attention: none, metric_loss: none, beta: 0}
  + triplet: {metric_loss: triplet}
  + WRT: {metric_loss: wrt}
  + WRT + centre: {beta: 0.0005}
  + WRT + centre + NLA: {attention: nla}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 3
published:
  baseline: {mAP: 76.65, mPSO: 36.41, Rank1: 94.59}
  + triplet: {mAP: 78.36, mPSO: 38.67, Rank1: 94.70}
  + WRT: {mAP: 78.84, mPSO: 39.25, Rank1: 95.55}
  + WRT + centre: {mAP: 78.98, mPSO: 41.89, Rank1: 96.30}
  + WRT + centre + NLA: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
