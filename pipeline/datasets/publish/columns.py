"""What publishing knows of each column: how private its text is, and what the card says of it.

A new column is published without an entry here, but a test asks that one with text gets a kind.
"""

# The kinds of text, in any table. Of a row that curation removed, only NAMES and LABELS are shown.
CONTENT = {
    *("prompt", "task_prompt", "original_prompt", "prefill", "completion", "reply", "verdict"),
    *("answer", "given_answer", "payload", "messages", "tools", "fields"),
}
"""The data itself. It is never changed, and a key in it stops a public upload."""
MESSAGES = {"error", "format_error", "text"}
"""Errors and warnings, which lose all that looks like a key, an address or a path."""
NAMES = {"model", "env", "name", "drop_reason"}
"""These may be a path, of which the last part stays."""
FIELDS = {
    *("task_id", "task_hash", "prompt_hash", "metadata", "reward_parts"),
    *("eval_id", "eval_set", "opponent_policy_id", "split", "stage"),
}
"""Small values, perhaps the user's. They lose keys, private addresses and personal paths."""
LABELS = {
    *("run_id", "rollout_id", "group_id", "parent_rollout_id", "judgement_id", "rollout_ids"),
    *("source", "variant", "engine", "tokenizer_hash", "logprobs_mode", "policy_id"),
    *("finish_reason", "status", "score_kind", "role", "kind", "stop_reason", "segments"),
}
"""rollmill's own ids and fixed words, which cannot quote a prompt or a reply."""
PRIVATE = {"columns"}
"""Published as nulls. A task's whole row has columns that the user never chose to use."""

ROLLOUTS = {
    "run_id, rollout_id, group_id": "unique across runs; a group is the answers to one task",
    "task_id, task_hash, prompt_hash": "the task's own id; the key into tasks/; the prompt's hash",
    "task_index, sample_index, group_size, group_seq": "the places of task, answer and group",
    "env, level, ladder_level, round": "the environment; the task's and the ladder's level",
    "source, parent_rollout_id": "how the answer came about, and the row that it was made from",
    "prompt, task_prompt, variant": "the messages sampled from, and the plain ones if those "
    "were primed",
    "prefill, completion": "the last reply, and its start that was given and is not trained on",
    "answer, given_answer": "the right answer, and the one read from the reply",
    "prompt_token_ids, completion_token_ids, logprobs, loss_mask": "the exact tokens and their "
    "log-probabilities, if the engine gave them; the mask is true on those that were sampled",
    "engine, model, tokenizer_hash, temperature, top_p, top_k": "how it was sampled",
    "logprobs_mode": "processed: after temperature, top-p and top-k; raw: before them",
    "policy_id, version_start, version_end": "the first policy, and the version at the first "
    "and last token",
    "finish_reason": "stop, or length at the token limit",
    "status, error, format_error": "ok or a failure, which is no wrong answer; why a reply could "
    "not be read",
    "correct, score, score_kind": "the verdict: binary, graded from 0 to 1, or relative to the "
    "group",
    "reward, reward_parts": "the score after shaping, and its parts as JSON",
    "pass_rate": "the group's mean score as sampled, removed rows included",
    "kept, drop_reason": "whether the row is one for GRPO and DPO, and why not",
    "removed": "curation removed the row, and nothing should be trained on it",
    "inclusion_probability": "the chance that such a row was sampled",
    "prompt_tokens, completion_tokens, latency_s, cost_usd, created_at": "what it took, and when",
    "metadata": "the task's own small fields, as JSON",
    "messages, tools": "the whole conversation, in OpenAI's shape; its tools' schemas, as JSON",
    "turns, stop_reason": "the model's replies; done, error, or the limit that ended the episode",
    "tool_call_count, tool_error_count": "the calls that were made, and those that failed",
    "segments": "the stretches of the completion's tokens: sampled, or the environment's",
    "row_number": "the task's row in its file",
    "teacher_logprobs, fields": "a teacher's log-probabilities; the parsed output, as JSON",
}
CONFIGS = {
    "table": "a row for each reply that passed: the columns in its prompt, completion, any fields",
    "sft": "messages: a whole conversation that passed, for supervised training",
    "dpo": "prompt, chosen, rejected: a better and a worse answer from one group",
    "rollouts": "every answer, with its verdict and all that is known of it",
}
"""The first that has rows is the default."""
OTHER_TABLES = {
    "tasks": "each task once",
    "evals": "answers to held-out tasks, which are not for training",
    "judgements": "each request to a judge, rewriter or simulated user, and each invalid reply",
    "metrics": "measurements of sampling and training",
}
WHY_EMPTY = {
    "sft": "no answer both passed and was finished",
    "dpo": "no kept group has two answers with different scores",
}
