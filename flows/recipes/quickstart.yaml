# One letter in one short word, sized for a laptop.
# GRPO alone teaches so small a model to answer "1" to everything, so a warm start comes first:
# worked answers that spell the word out and count as they go.
env:
  name: letter-counting
  thinking: required

groups: 40
rounds: 2

policy:
  engine: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct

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
  learning_rate: 3.0e-5
  batch_size: 64
  micro_batch_tokens: 512

evaluation:
  tasks: 300
  temperature: 0

small:
  policy: {engine: embedded}
