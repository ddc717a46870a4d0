# Endless generated math problems, on a ladder of seven levels. Sized for a GPU.
env:
  name: infinite-math
  rewrite: false  # true needs a `rewriter:` section
  reward:
    right: 1.0
    wrong: -0.5
    thinking: 0.2
    box: 0.2
    length_penalty: 1.0
    length_penalty_from: 0.6

keep: 64
groups: 2048
rounds: 100
max_staleness: 2

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 6144]

sampling:
  group_size: 8
  temperature: 0.7
  max_tokens: 4096
  prefill: <think>

# A group that is all right or all wrong is dropped anyway, as no_signal.
filter:
  min_pass_rate: 0.0
  max_pass_rate: 1.0

curriculum:
  start: 1
  window: 10
  up_above: 0.8
  up_at_threshold: true
  down_below: 0.0

train:
  algo: grpo
  lora_rank: 16
  batch_size: 256
  gradient_checkpointing: true

evaluation:
  tasks: 490
  temperature: 0.0
  every: 25

# So small a model cannot think its way to an answer, so the prefill goes straight to the box.
# It would copy the question there, so a warm start shows it that a number belongs in it.
small:
  keep: null
  groups: 12
  rounds: 3
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 8, max_tokens: 32, prefill: '<think></think>The answer is \boxed{'}
  curriculum: {highest: 2}
  warm_start: {demonstrations: 48, learning_rate: 5.0e-4, batch_size: 8}
  train:
    learning_rate: 2.0e-4
    batch_size: 32
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 100}
