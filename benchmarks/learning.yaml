# The quickstart's settings, not tuned further, with ten rounds in place of two. Both sides use float32,
# as they do on a CPU, so that a GPU runs the same experiment.
env:
  name: letter-counting
  thinking: required

groups: 30
rounds: 10

policy:
  engine: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32

sampling:
  group_size: 8
  temperature: 0.8
  max_tokens: 26
  prefill: <think>

filter:
  min_pass_rate: 0.2
  max_pass_rate: 0.8

curriculum:
  start: 1
  highest: 1

warm_start:
  demonstrations: 640
  batch_size: 8
  learning_rate: 8.0e-4
  warmup_steps: 3
  schedule: linear

train:
  algo: grpo
  dtype: float32
  learning_rate: 3.0e-5
  batch_size: 64
  micro_batch_tokens: 512

evaluation:
  tasks: 500
  temperature: 0
  every: 5
