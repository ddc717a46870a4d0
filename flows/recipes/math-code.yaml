# Math problems and programming tasks, mixed freely. Give yours with --tasks. Sized for a GPU.
env:
  name: math-code

keep: 64
groups: 2048
rounds: 100
max_staleness: 4

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  timeout_s: 14400  # a request's time includes its wait in vLLM's queue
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

small:
  keep: null
  groups: 8
  rounds: 2
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 4, max_tokens: 96}
  train:
    learning_rate: 2.0e-4
    batch_size: 32
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 8}
