# Math problems, with Python in a sandbox. Give yours with --tasks. Sized for a GPU.
env:
  name: math-tools
  tools: [python]
  max_turns: 8

keep: 64
groups: 2048
rounds: 100
max_staleness: 2

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 16384]

sampling:
  group_size: 16
  temperature: 1.0
  max_tokens: 4096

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

# So small a model never calls a tool by itself, so a warm start shows it how. That needs a `program`
# or a `solution` in each row. For tasks with neither, set warm_start.demonstrations to 0.
small:
  env: {max_turns: 2}
  keep: null
  groups: 4
  rounds: 2
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 6, max_tokens: 96}
  filter: {min_pass_rate: 0.0, max_pass_rate: 1.0}
  warm_start: {demonstrations: 40, learning_rate: 1.0e-3, batch_size: 2}
  train:
    learning_rate: 2.0e-4
    batch_size: 12
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 8, temperature: 0}
