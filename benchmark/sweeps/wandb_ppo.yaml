# A search for PPO's settings: `wandb sweep wandb_ppo.yaml`, then the `wandb agent` command that it prints.
program: ppo_gpu.py
method: bayes
metric:
  name: eval_return
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "--track", "--no-progress", "${args}"]
parameters:
  env_id:
    value: Pendulum-v1
  env_kwargs:
    value: "g=9.81"
  total_timesteps:
    value: 500000
  seed:
    distribution: int_uniform
    min: 100
    max: 1000000
  learning_rate:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.01
  gamma:
    values: [0.9, 0.95, 0.99]
  num_steps:
    values: [16, 32, 64]
  anneal_lr:
    values: [true, false]
