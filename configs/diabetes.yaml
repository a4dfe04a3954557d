# A regression with momentum SGD, with every range given.
workload: diabetes
space:
  learning_rate: {low: 1e-5, high: 10}
  batch_size: [8, 32, 128]
  init_scale: {low: 0.25, high: 4}
  clip: {low: 0.1, high: 10, off: true}
