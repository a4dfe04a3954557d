workload: train.py:train
bursts: 48
steps: 60
confirm_seeds: 2
