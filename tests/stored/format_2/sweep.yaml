workload: train.py:train
bursts: 48
steps: 60
confirm_seeds: 2
constant_loss: 2.3
drift_runs: 4
workers: 1
mlflow: {children: 0}
