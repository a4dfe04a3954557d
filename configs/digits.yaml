# A classifier with Adam. Only `workload` is required; the other keys show their defaults.
workload: digits
space:
  batch_size: [8, 32, 128]
  init_scale: {low: 0.25, high: 4}
bursts: 128
steps: 200
