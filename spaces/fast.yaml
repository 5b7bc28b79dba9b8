# What is the shortest training that is as good as the paper's 90 epochs?
# Take the row with the fewest epochs whose verdict is `equal` or `better`.
name: fast
design: rows
rows:
  MDFE-Net: {}
  cosine, 10 epochs: {schedule: cosine, epochs: 10, warmup_epochs: 1, warmup_per_step: true}
  cosine, 20 epochs: {schedule: cosine, epochs: 20, warmup_epochs: 1, warmup_per_step: true}
  cosine, 40 epochs: {schedule: cosine, epochs: 40, warmup_epochs: 2, warmup_per_step: true}
  VOC-ReID, 40 epochs: &voc
    backbone: resnet50_ibn_a
    attention: none
    pooling: gem
    identity_loss: circle
    identity_loss.scale: 64
    identity_loss.margin: 0.35
    metric_loss: triplet
    margin: 0.3
    beta: 0
    optimizer: adam
    lr: 3.5e-4
    schedule: cosine
    epochs: 40
    frozen_epochs: 2
    batch_size: 64
    instances: 16
    image_size: 320
  # About a third of the arithmetic of the row above.
  VOC-ReID, 20 epochs at 256 px: {<<: *voc, epochs: 20, warmup_epochs: 5, image_size: 256}
seeds: 3

# Published scores on VeRi-776's test split, from the authors' code. Reports show them if you add `split: test`.
citation: >-
  Bai and Rong, Scientific Reports 14:31386 (2024); Zhu, Luo, Fu and Ji, CVPR Workshops 2020, as listed at
  github.com/Xiangyu-CAS/AICity2020-VOC-ReID
published:
  MDFE-Net: {mAP: 80.33, mPSO: 43.47, Rank1: 97.01}
  VOC-ReID, 40 epochs: {mAP: 81.6, Rank1: 96.8}
