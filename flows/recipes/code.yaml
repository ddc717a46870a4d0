# Programming tasks with tests, run in a sandbox. Give yours with --tasks. Sized for a GPU.
env:
  name: code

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

# A truncated reply is wrong, so the policy learns to stop after its program.
small:
  keep: null
  groups: 4
  rounds: 3
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 48, prefill: "```python\n"}
  filter: {min_pass_rate: 0.0, max_pass_rate: 1.0}
  train:
    learning_rate: 4.0e-4
    batch_size: 16
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 8, samples: 4, temperature: 1.0}
