# Which of five numbers is the smallest? Sized for a laptop, and learnt by RL alone.
env:
  name: smallest-number

groups: 16
rounds: 8

policy:
  engine: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct

sampling:
  group_size: 8
  max_tokens: 3  # a space and two digits
  prefill: The smallest is

curriculum:
  level: 3

evaluation:
  tasks: 200
  temperature: 0

small:
  policy: {engine: embedded}
