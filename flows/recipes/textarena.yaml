# A single-player game of TextArena, which is the extra `textarena`. Sized for a GPU.
env:
  name: textarena
  game: Mastermind-v0

keep: 64
groups: 2048
rounds: 100
max_staleness: 1

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 16384]

sampling:
  group_size: 16
  temperature: 1.0
  max_tokens: 512

# A group whose scores are all alike is dropped anyway, as no_signal.
filter:
  min_pass_rate: 0.0
  max_pass_rate: 1.0

train:
  algo: grpo
  lora_rank: 16
  batch_size: 256
  gradient_checkpointing: true

evaluation:
  every: 25

# A truncated first reply scores 0, so the policy learns to give its move and stop.
small:
  env: {game: GuessTheNumber-v0, max_turns: 2}
  keep: null
  groups: 4
  rounds: 4
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 6, prefill: '['}
  train:
    learning_rate: 4.0e-4
    batch_size: 16
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 8, samples: 4, temperature: 1.0}
