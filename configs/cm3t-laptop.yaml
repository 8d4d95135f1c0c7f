# CM3T on your own clips without a GPU: an ImageNet Swin-T, inflated, on 8 small frames. It has
# learned nothing about motion, so a second head reads where and when the tokens of stage 2 change.
method: cm3t
epochs: 6
clip: {frames: 8, size: 112}
backbone:
  weights: hf://microsoft/swin-tiny-patch4-window7-224
  inflated_frames: 1
  motion_stages: [2]
prefix: {offset: -4}
train: {batch_size: 8, lr: 1.5e-3, warmup: 0.1, max_grad_norm: 1, patience: 6}
