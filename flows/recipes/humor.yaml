# A judge marks jokes in a given style and format on a rubric. Sized for a GPU.
env:
  name: humor
  scorer: rubric

keep: 64
groups: 2048
rounds: 100
max_staleness: 1

# The policy and the judge are one model and use one vLLM.
policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 8192]

judge:
  engine: vllm
  model: Qwen/Qwen3-4B
  temperature: 0
  max_tokens: 1024
  chat_template_kwargs: {enable_thinking: false}
  server:
    args: [--max-model-len, 12288]

sampling:
  group_size: 2
  temperature: 1.0
  max_tokens: 2048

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
    # Each criterion is a request, so two of the six.
    criteria:
      - {name: funniness, question: 'Is the answer funny?'}
      - {name: coherence, question: 'Does the answer make sense?'}
  keep: null
  groups: 4
  rounds: 4
  max_staleness: 0
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  judge:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {group_size: 6, max_tokens: 24}
  train:
    learning_rate: 5.0e-4
    batch_size: 12
    micro_batch_tokens: 512
    gradient_checkpointing: false
  evaluation: {tasks: 12, samples: 2}
