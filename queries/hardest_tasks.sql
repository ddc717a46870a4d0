-- The 20 tasks with the lowest pass rate, and the commonest wrong answer to each.
WITH hardest AS (
    -- An imported dump holds only right answers: each stands for 1 / pass_rate sampled ones.
    SELECT task_hash, sum(score) / sum(
        CASE WHEN source = 'imported' AND completion_tokens IS NULL AND rollouts.pass_rate > 0
        THEN 1 / rollouts.pass_rate ELSE 1 END
    ) AS pass_rate, count(*) AS rollouts
    FROM rollouts
    WHERE status = 'ok' AND source <> 'demonstration' AND score_kind IN ('binary', 'graded')
        AND task_hash <> repeat('0', 32)  -- all the tasks that a dataset leaves out
    GROUP BY task_hash
    ORDER BY pass_rate, rollouts DESC, task_hash
    LIMIT 20
)
SELECT
    left(any_value(task_id), 12) AS task_id,
    any_value(level) AS level,
    round(hardest.pass_rate, 4) AS pass_rate,
    hardest.rollouts,
    any_value(answer) AS answer,
    mode(given_answer) FILTER (NOT correct) AS commonest_wrong,
    right(any_value(task_prompt[-1].content), 60) AS prompt_ends
FROM hardest JOIN rollouts USING (task_hash)
GROUP BY task_hash, hardest.pass_rate, hardest.rollouts
ORDER BY hardest.pass_rate, hardest.rollouts DESC, task_hash;
