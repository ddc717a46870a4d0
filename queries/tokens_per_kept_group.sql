-- What one kept group cost in tokens, counting the dropped ones. Plain answers share one prompt.
WITH groups AS (
    SELECT
        round,
        bool_or(kept) AS kept,
        if(max(turns) > 1, sum(prompt_tokens), max(prompt_tokens)) AS prompt_tokens,
        sum(completion_tokens) AS completion_tokens
    FROM rollouts
    WHERE source = 'sampled'
    GROUP BY round, group_id
)
SELECT
    round,
    count(*) AS groups,
    count(*) FILTER (kept) AS kept_groups,
    sum(prompt_tokens)::BIGINT AS prompt_tokens,
    sum(completion_tokens)::BIGINT AS completion_tokens,
    round((sum(prompt_tokens) + sum(completion_tokens)) / nullif(kept_groups, 0), 1)
        AS tokens_per_kept_group
FROM groups
GROUP BY round
ORDER BY round;
