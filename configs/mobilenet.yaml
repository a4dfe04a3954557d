# BatchNorm on a 1x1 map. Batch size 1 is ruled out, and the others are swept as usual.
workload: mobilenet
space:
  batch_size: [1, 8, 32]
  init_scale: 1
  clip: off
bursts: 96
