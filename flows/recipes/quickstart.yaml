# One letter in one short word, sized for a laptop.
# GRPO alone teaches so small a model to answer "1" to everything, so a warm start comes first.
env:
  name: letter-counting
  thinking: optional

groups: 128
rounds: 3

policy:
  engine: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct

sampling:
  group_size: 8
  temperature: 1.0
  max_tokens: 8
  prefill: <answer>

filter:
  min_pass_rate: 0.2
  max_pass_rate: 0.8

curriculum:
  start: 1
  highest: 1

warm_start:
  demonstrations: 1600
  batch_size: 16
  learning_rate: 1.0e-3
  warmup_steps: 8
  schedule: linear

train:
  algo: grpo
  learning_rate: 5.0e-5
  batch_size: 128
  micro_batch_tokens: 512

evaluation:
  tasks: 400
  temperature: 0.6

small:
  policy: {engine: embedded}
