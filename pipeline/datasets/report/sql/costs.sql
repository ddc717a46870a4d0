-- Tokens, seconds and dollars of each kind of work. A group's plain answers share one prompt.
WITH requests AS (
    SELECT if(eval_id IS NULL, 'Sampling', 'Evaluation') AS work, sum(greatest(turns, 1)) AS replies,
           if(max(turns) > 1, sum(prompt_tokens), max(prompt_tokens)) AS prompt_tokens,
           sum(completion_tokens) AS completion_tokens, sum(cost_usd) AS dollars
    FROM (FROM rollouts UNION ALL BY NAME FROM evals)
    WHERE source <> 'demonstration'
    GROUP BY work, hash(group_id)
    UNION ALL
    SELECT CASE role WHEN 'judge' THEN 'Judging' WHEN 'rewriter' THEN 'Rewriting'
                     WHEN 'simulated_user' THEN 'Simulated user' WHEN 'teacher' THEN 'Teacher'
                     WHEN 'policy' THEN 'Invalid replies' ELSE role END,
           1, prompt_tokens, completion_tokens, cost_usd
    FROM judgements
), counted AS (
    SELECT work, sum(replies)::BIGINT AS replies, sum(prompt_tokens)::BIGINT AS prompt_tokens,
           sum(completion_tokens)::BIGINT AS completion_tokens, sum(dollars) AS dollars
    FROM requests
    GROUP BY work
), timed AS (
    SELECT CASE stage WHEN 'generate' THEN 'Sampling' ELSE 'Training' END AS work,
           sum(seconds) AS seconds
    FROM (
        -- A resumed round adds its own time; a training's figure is its whole time.
        SELECT stage, if(stage = 'train', arg_max(value, created_at), sum(value)) AS seconds
        FROM metrics
        WHERE name = 'seconds' AND stage IN ('generate', 'train')
        GROUP BY run_id, stage, round, version
    )
    GROUP BY ALL
)
FROM counted FULL JOIN timed USING (work)
ORDER BY list_position(
    ['Sampling', 'Invalid replies', 'Simulated user', 'Rewriting', 'Judging', 'Teacher',
     'Training', 'Evaluation'],
    work
);
