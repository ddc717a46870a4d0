# One reply to each row of your file: give --tasks and --template. Unscored, unless you add rewards.
env:
  name: prompts

policy:
  engine: vllm
  model: Qwen/Qwen3-4B
  server:
    args: [--max-model-len, 16384]

sampling:
  group_size: 1
  max_tokens: 4096

filter:
  keep: passed

train:
  algo: sft

small:
  policy:
    engine: embedded
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server: {args: []}
  sampling: {max_tokens: 256}
