# A detector that diverges at its own settings. The map shows how far a smaller init and clipping move the edge.
workload: yolo
space:
  batch_size: 16
  init_scale: {low: 0.25, high: 1}
  clip: {low: 1, high: 30, off: true}
