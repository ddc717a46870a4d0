# Add up four digits in three written steps. Sized for a laptop, and learnt by RL alone.
env:
  name: running-sum

groups: 16
rounds: 6

policy:
  engine: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct

sampling:
  group_size: 8
  max_tokens: 26

curriculum:
  level: 2

train:
  batch_size: 32

evaluation:
  tasks: 100
  temperature: 0

small:
  policy: {engine: embedded}
