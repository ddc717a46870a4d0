# The `small` sections of the first release's recipes, of which its runs stored no copy.
# They are read only to resume those runs. Never change them.
code:
  keep: null
  groups: 8
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  sampling: {group_size: 4, max_tokens: 96}
  train: {learning_rate: 0.0001, batch_size: 32, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 8}
humor:
  env: {cut_off_loses: false, one_question_a_criterion: true}
  keep: null
  groups: 6
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  judge: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, prefill: 'The number is $\boxed{', max_tokens: 4, server: {args: []}}
  sampling: {max_tokens: 128}
  train: {learning_rate: 0.0001, batch_size: 64, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 6}
infinite-math:
  keep: null
  groups: 16
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  sampling: {group_size: 8, max_tokens: 32, prefill: '<think></think>The answer is \boxed{'}
  curriculum: {highest: 2}
  train: {learning_rate: 0.0001, batch_size: 64, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 40}
letter-counting:
  env: {thinking: optional}
  keep: null
  groups: 48
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  sampling: {group_size: 8, max_tokens: 16, prefill: <answer>}
  curriculum: {start: 1, highest: 2}
  train: {learning_rate: 0.0001, batch_size: 64, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 200}
math-code:
  keep: null
  groups: 8
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  sampling: {group_size: 4, max_tokens: 96}
  train: {learning_rate: 0.0001, batch_size: 32, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 8}
math:
  keep: null
  groups: 8
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  sampling: {group_size: 4, max_tokens: 96}
  train: {learning_rate: 0.0001, batch_size: 32, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 8}
philosophy:
  env: {cut_off_loses: false, max_prompt_chars: 4000}
  keep: null
  groups: 6
  rounds: 2
  max_staleness: 0
  policy: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, server: {args: []}}
  judge: {engine: embedded, model: HuggingFaceTB/SmolLM2-135M-Instruct, prefill: '\boxed{', max_tokens: 8, server: {args: []}}
  sampling: {max_tokens: 128}
  train: {learning_rate: 0.0001, batch_size: 64, micro_batch_tokens: 512, gradient_checkpointing: false}
  evaluation: {tasks: 6}
quickstart:
  policy: {engine: embedded}
