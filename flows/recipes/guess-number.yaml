# Find a secret number in a few turns, told "higher" or "lower" after each guess. Sized for a GPU.
env:
  name: guess-number
  numbers: 31
  max_turns: 5

groups: 62
rounds: 50
max_staleness: 1

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 4096]

sampling:
  group_size: 16
  max_tokens: 8
  prefill: "<think>\n\n</think>\n\nYour number is "

train:
  algo: grpo
  batch_size: 256

evaluation:
  tasks: 496
  temperature: 0

small:
  env: {numbers: 3, max_turns: 2}
  groups: 12  # four lists, with each of their secrets
  rounds: 16
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 4, prefill: "Your number is "}
  train:
    learning_rate: 4.0e-4
    schedule: linear
    schedule_over: run
    batch_size: 48
    micro_batch_tokens: 1024
  evaluation: {tasks: 120}
