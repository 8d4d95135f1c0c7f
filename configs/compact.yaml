# The compact video encoder, trained from random weights. It crops and augments its own inputs.
# Setting encoder.type=compact in another recipe, or for one sensor, brings these settings with it.
method: cm2net
epochs: auto
clip: {frames: 16, size: 80, margin: false}
augment: {views: 1, min_area: 1, brightness: 0}
text: {prefix: A video of a person}
encoder: {type: compact}
loss: {lambda: 0.1, tau: 0.1, smoothing: 0.1}
train:
  batch_size: 16
  group_size: null
  steps: 2700
  max_epochs: 100
  lr: 3e-3
  new_lr: 3e-4
  warmup: 0.1
  patience: null
