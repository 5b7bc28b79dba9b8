# The paper's Table 6. Which kind of attention?
name: table6
design: rows
rows:
  SAM: {attention: sam}
  CAM: {attention: cam}
  CBAM: {attention: cbam}
  NLA: {attention: nla}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 6
published:
  SAM: {mAP: 76.90, mPSO: 36.70, Rank1: 95.72}
  CAM: {mAP: 77.00, mPSO: 37.69, Rank1: 95.88}
  CBAM: {mAP: 79.67, mPSO: 43.20, Rank1: 96.70}
  NLA: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
