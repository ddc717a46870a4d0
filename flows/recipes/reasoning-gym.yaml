# A task of the reasoning-gym library, which is the extra `gym`. Sized for a GPU.
env:
  name: reasoning-gym
  task: leg_counting

keep: 64
groups: 2048
rounds: 100
max_staleness: 4

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 12288]

sampling:
  group_size: 16
  temperature: 1.0
  max_tokens: 8192

filter:
  min_pass_rate: 0.05
  max_pass_rate: 0.95

train:
  algo: grpo
  lora_rank: 16
  batch_size: 256
  gradient_checkpointing: true

evaluation:
  every: 25

# So small a model seldom closes the answer's tag, so a warm start shows it how.
small:
  env: {task: gcd}
  keep: null
  groups: 8
  rounds: 3
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 16, prefill: <answer>}
  filter: {min_pass_rate: 0.0, max_pass_rate: 1.0}
  warm_start: {demonstrations: 24, learning_rate: 5.0e-4, batch_size: 4}
  train:
    learning_rate: 2.0e-4
    batch_size: 32
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 32}
