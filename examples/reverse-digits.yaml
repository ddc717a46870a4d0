env:
  name: reverse_digits.py
  shortest: 2

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

groups: 32
sampling: {group_size: 8, max_tokens: 16, prefill: <answer>}
warm_start: {demonstrations: 160, batch_size: 8, learning_rate: 5.0e-4}
train: {learning_rate: 5.0e-5, batch_size: 64, micro_batch_tokens: 512}
curriculum: {highest: 3}
evaluation: {tasks: 60}
