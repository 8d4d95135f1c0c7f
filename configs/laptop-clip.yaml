# Few clips whose classes differ by objects, without a GPU. CLIP's backbone stays frozen and sees
# each clip once, through changed tokens; only the motion readout and the heads train.
# It sets every key that compact.yaml sets, since a change to another encoder starts from it.
method: cm2net
epochs: 20
clip: {frames: 8, size: 224, margin: true}
augment: {views: 1, min_area: 0.7, brightness: 0.2}
text: {prefix: A video of a person}
encoder:
  type: uniformerv2
  weights: clip
  tuning: frozen
loss: {lambda: 0.5, tau: 1.0, smoothing: 0}
train:
  batch_size: 16
  group_size: null
  steps: 1000
  max_epochs: 200
  lr: 5e-4
  new_lr: null
  warmup: 0.1
  patience: null
