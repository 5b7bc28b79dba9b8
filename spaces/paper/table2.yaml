# The paper's Table 2. Which backbone? Without attention and with cross-entropy alone.
name: table2
design: rows
base: {attention: none, metric_loss: none, beta: 0}
reference: resnet50
rows:
  squeezenet1_1: {backbone: squeezenet1_1}
  mobilenet_v2: {backbone: mobilenet_v2}
  shufflenet_v2: {backbone: shufflenet_v2}
  xception: {backbone: xception}
  inception_v4: {backbone: inception_v4}
  densenet169: {backbone: densenet169}
  resnet50: {backbone: resnet50}
seeds: 1
split: test

# The authors' scores on VeRi-776, not ours.
citation: Bai and Rong, Scientific Reports 14:31386 (2024), doi:10.1038/s41598-024-82755-3, Table 2
published:
  squeezenet1_1: {mAP: 38.87, mPSO: 9.31, Rank1: 76.76}
  mobilenet_v2: {mAP: 44.86, mPSO: 9.65, Rank1: 80.69}
  shufflenet_v2: {mAP: 58.98, mPSO: 18.69, Rank1: 88.38}
  xception: {mAP: 60.40, mPSO: 17.82, Rank1: 90.23}
  inception_v4: {mAP: 60.70, mPSO: 19.58, Rank1: 88.80}
  densenet169: {mAP: 63.21, mPSO: 23.49, Rank1: 90.05}
  resnet50: {mAP: 66.10, mPSO: 24.13, Rank1: 90.87}
