-- The chance that k answers hold a right one, for each evaluated policy: in all, then by level.
WITH answers AS (
    FROM evals WHERE score_kind <> 'relative' AND eval_id NOT LIKE '%-opponent'
), sets AS (
    SELECT eval_set, min(created_at) AS began, max(group_size) AS samples,
           unnest(list_distinct([least(1 << power, samples) FOR power IN range(32)])) AS k
    FROM answers
    GROUP BY eval_set
), counted AS (
    SELECT eval_set, version_start AS version, task_index, level,
           count(correct) AS verdicts, count(*) FILTER (NOT correct) AS wrong
    FROM answers
    WHERE status = 'ok'
    GROUP BY ALL
), chances AS (
    -- The unbiased estimate: 1 - C(wrong, k) / C(verdicts, k).
    SELECT *, 1 - list_product([greatest(wrong - i, 0) / (verdicts - i) FOR i IN range(k)]) AS chance
    FROM counted JOIN sets USING (eval_set)
    WHERE verdicts >= k
), estimates AS (
    SELECT
        eval_set, version, level, k, min(began) AS began, count(*) AS tasks, avg(chance) AS p,
        -- The Wilson interval, over the effective number of tasks; 3.841459 is 1.96 squared.
        tasks * (tasks * p * (1 - p) + 1) / (tasks * var_pop(chance) + 1) AS effective,
        3.841459 / effective AS spread,
        (p + spread / 2) / (1 + spread) AS centre,
        sqrt(spread * p * (1 - p) + spread * spread / 4) / (1 + spread) AS half
    FROM chances
    GROUP BY eval_set, version, k, ROLLUP (level)
    HAVING level IS NOT NULL OR grouping(level) = 1
)
SELECT
    version,
    level,
    k,
    tasks,
    round(p, 4) AS pass_at_k,
    round(greatest(0, centre - half), 4) AS low,
    round(centre + half, 4) AS high,
    eval_set
FROM estimates
ORDER BY began, version, level NULLS FIRST, k;
