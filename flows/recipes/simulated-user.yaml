# A second model plays a user with a private goal, and a judge marks the conversation. Sized for a GPU.
env:
  name: simulated-user
  max_turns: 6

keep: 64
groups: 2048
rounds: 100
max_staleness: 1

# All three are one model and use one vLLM.
policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 8192]

simulated_user:
  engine: vllm
  model: Qwen/Qwen3-4B
  temperature: 0.7
  max_tokens: 256
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 12288]

judge:
  engine: vllm
  model: Qwen/Qwen3-4B
  temperature: 0
  max_tokens: 1024
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 12288]

sampling:
  group_size: 8
  temperature: 1.0
  max_tokens: 1024

train:
  algo: grpo
  lora_rank: 16
  learning_rate: 1.0e-5
  batch_size: 256
  gradient_checkpointing: true

evaluation:
  temperature: 1.0
  every: 25

# A truncated reply loses, so the policy learns to finish. So small a judge teaches little more.
small:
  env:
    max_turns: 2
    # Each criterion is a request, so one of the three.
    criteria:
      - {name: listening, question: 'Does the assistant ask for what it lacks, and use it?'}
  keep: null
  groups: 3
  rounds: 4
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  simulated_user:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 16
    server: {args: []}
  judge:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  # The prefill makes it ask a question. Else it writes on to the limit, and the user gets no turn.
  sampling: {group_size: 6, max_tokens: 16, prefill: Sure. What}
  train:
    learning_rate: 5.0e-4
    batch_size: 9
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 6, samples: 2}
