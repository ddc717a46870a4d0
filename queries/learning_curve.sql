-- Held-out accuracy of each evaluated policy, with its 95% interval and the best constant answer's.
WITH scored AS (
    SELECT eval_set, version_start AS version, task_index, min(round) FILTER (status = 'ok') AS round,
           avg(score) FILTER (status = 'ok') AS task_score, max(group_size) AS samples,
           min(created_at) FILTER (status = 'ok') AS began,
           any_value(answer) FILTER (score_kind = 'binary') AS answer
    FROM evals
    WHERE score_kind <> 'relative' AND eval_id NOT LIKE '%-opponent'
    GROUP BY eval_set, version_start, task_index
    HAVING task_score IS NOT NULL
), constant AS (
    SELECT eval_set, version, max(tasks) AS tasks_right
    FROM (SELECT eval_set, version, answer, count(answer) AS tasks FROM scored GROUP BY ALL)
    GROUP BY ALL
), policies AS (
    SELECT
        eval_set, version, min(round) AS round, min(began) AS began,
        count(*) AS tasks, avg(task_score) AS p, least(1, greatest(0, p)) AS share,
        -- The Wilson interval, over the effective number of tasks; 3.841459 is 1.96 squared.
        CASE WHEN max(samples) = 1 THEN tasks
             ELSE tasks * (tasks * share * (1 - share) + 1) / (tasks * var_pop(task_score) + 1)
        END AS effective,
        3.841459 / effective AS spread,
        (share + spread / 2) / (1 + spread) AS centre,
        sqrt(spread * share * (1 - share) + spread * spread / 4) / (1 + spread) AS half
    FROM scored
    GROUP BY eval_set, version
)
SELECT
    version,
    round,
    tasks,
    round(p, 4) AS accuracy,
    round(centre - half, 4) AS low,
    round(centre + half, 4) AS high,
    round(p - lag(p) OVER (PARTITION BY eval_set ORDER BY version), 4) AS gain,
    round(nullif(tasks_right, 0) / tasks, 4) AS constant_baseline,
    eval_set
FROM policies JOIN constant USING (eval_set, version)
ORDER BY began;
