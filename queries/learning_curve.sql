-- Held-out accuracy of each evaluated policy, with its 95% interval and the best constant answer's.
WITH scored AS (
    SELECT eval_set, version_start AS version, round, score, created_at,
           CASE WHEN score_kind = 'binary' THEN answer END AS answer
    FROM evals
    WHERE status = 'ok' AND score_kind <> 'relative' AND eval_id NOT LIKE '%-opponent'
), constant AS (
    SELECT eval_set, version, max(tasks) AS tasks_right
    FROM (SELECT eval_set, version, answer, count(answer) AS tasks FROM scored GROUP BY ALL)
    GROUP BY ALL
), policies AS (
    SELECT
        eval_set, version, min(round) AS round, min(created_at) AS began,
        count(*) AS tasks, avg(score) AS p,
        -- The Wilson interval; 3.841459 is 1.96 squared.
        3.841459 / count(*) AS spread,
        (p + spread / 2) / (1 + spread) AS centre,
        sqrt(spread * p * (1 - p) + spread * spread / 4) / (1 + spread) AS half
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
