# A detector with one class too few. The opening checks stop this sweep; sweeps.examples.ssd:fixed passes them.
workload: ssd
space:
  batch_size: [8, 32]
