# Math problems with a known answer. Give yours with --tasks. Sized for a GPU.
env:
  name: math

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

# So small a model seldom states its answer unless the prefill begins the sentence.
small:
  keep: null
  groups: 8
  rounds: 8
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 16, prefill: The answer is}
  filter: {min_pass_rate: 0.0, max_pass_rate: 1.0}
  train:
    learning_rate: 4.0e-4
    batch_size: 32
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 8, samples: 16, temperature: 1.0}
