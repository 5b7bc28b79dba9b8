# Does a vision transformer beat MDFE-Net's ResNet-50, when each backbone gets its own learning rate?
#
# Published scores on VeRi-776's test split, from the authors' code. Both methods add modules that no row here has:
#   CLIP-ReID (Li, Sun and Li, AAAI 2023)  83.3 mAP  ViT-B/16, Adam at 5e-6, 60 epochs, 16 × 4 images
#   TransReID (He et al., ICCV 2021)       82.4 mAP  ViT-B/16, SGD at 0.01 with cosine, 120 epochs, 16 × 4 images
name: transformers
design: optimize
base:
  image_size: 224 # A multiple of both patch sizes, 14 and 16.
  batch_size: 64
  instances: 4
  schedule: cosine
  epochs: 60
  warmup_epochs: 5
  warmup_per_step: true
vary:
  backbone:
    resnet50:
      lr: {low: 1e-4, high: 1e-3, log: true}
    timm/vit_small_patch14_dinov2.lvd142m:
      <<: &transformer {attention: none, pooling: cls, optimizer: adamw, weight_decay: 0.05, drop_path: 0.1}
      lr: {low: 5e-6, high: 2e-4, log: true}
    timm/vit_base_patch16_clip_quickgelu_224.openai: # OpenAI trained CLIP with QuickGELU.
      <<: *transformer
      lr: {low: 1e-6, high: 5e-5, log: true}
budget: {trials: 21} # 12 to search, and 9 to confirm.
confirm: {top: 2, seeds: 3}
