# Count letters in words and random strings, on a ladder of ten levels. Sized for a GPU.
env:
  name: letter-counting
  thinking: required

keep: 64
groups: 2048
rounds: 100
max_staleness: 4

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 16384]

sampling:
  group_size: 16
  temperature: 1.0
  max_tokens: 15360

filter:
  min_pass_rate: 0.2
  max_pass_rate: 0.8

curriculum:
  start: 3
  window: 150
  up_above: 0.8
  down_below: 0.2

train:
  algo: grpo
  lora_rank: 16
  batch_size: 256
  gradient_checkpointing: true

evaluation:
  tasks: 500
  temperature: 0.6
  every: 25

small:
  env: {thinking: optional}
  keep: null
  groups: 48
  rounds: 2
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 16, prefill: <answer>}
  curriculum: {start: 1, highest: 2}
  train:
    learning_rate: 2.0e-4
    batch_size: 64
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 200}
