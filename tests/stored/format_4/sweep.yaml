workload: train.py:train
space:
  optimizer.momentum: [0, 0.5]
bursts: 40
steps: 60
confirm_seeds: 2
drift_runs: 4
workers: 1
mlflow: {children: 0}
