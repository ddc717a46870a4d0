-- Each evaluated policy against its opponent and the policy before it, task by task, and by level.
WITH scored AS (
    SELECT eval_set, task_index, level, avg(score) AS score, min(created_at) AS began,
           CASE WHEN eval_id NOT LIKE '%-opponent' THEN version_start END AS version
    FROM evals
    WHERE status = 'ok' AND score_kind <> 'relative'
    GROUP BY ALL
), policies AS (
    SELECT eval_set, version, min(began) AS began,
           lag(version) OVER (PARTITION BY eval_set ORDER BY version) AS previous
    FROM scored
    WHERE version IS NOT NULL
    GROUP BY eval_set, version
), pairs AS (
    SELECT policies.*, ours.level, coalesce('version ' || theirs.version, 'opponent') AS against,
           ours.score AS our_score, theirs.score AS their_score, ours.score - theirs.score AS change
    FROM policies
    JOIN scored ours USING (eval_set, version)
    JOIN scored theirs ON theirs.eval_set = ours.eval_set AND theirs.task_index = ours.task_index
    WHERE theirs.version IS NULL OR theirs.version = previous
), compared AS (
    SELECT
        eval_set, version, against, level, min(began) AS began, count(*) AS tasks,
        avg(our_score) AS ours, avg(their_score) AS theirs, greatest(1, max(abs(change))) AS most,
        -- Bonett and Price's interval: the normal one, after adding a task won and a task lost.
        sum(change) / (tasks + 2) AS centre,
        sqrt(((sum(change * change) + 2) / (tasks + 2) - centre * centre) / (tasks + 2)) AS error,
        -- DuckDB has no erfc. This is Abramowitz and Stegun's 7.1.26, good to 2e-7.
        abs(centre) / error / sqrt(2) AS x,
        1 / (1 + 0.3275911 * x) AS t,
        exp(-x * x) * t * (0.254829592 + t * (-0.284496736 + t * (1.421413741
            + t * (-1.453152027 + t * 1.061405429)))) AS p
    FROM pairs
    GROUP BY eval_set, version, against, ROLLUP (level)
    HAVING level IS NOT NULL OR grouping(level) = 1
)
SELECT
    version,
    against,
    level,
    tasks,
    round(ours, 4) AS accuracy,
    round(theirs, 4) AS opponent_accuracy,
    round(ours - theirs, 4) AS difference,
    round(greatest(-most, centre - 1.959964 * error), 4) AS low,
    round(least(most, centre + 1.959964 * error), 4) AS high,
    round(p, 6) AS p_value,
    CASE WHEN abs(centre) <= 1.959964 * error THEN 'not distinguishable'
         WHEN centre > 0 THEN 'better' ELSE 'worse' END AS verdict,
    eval_set
FROM compared
ORDER BY began, version, against, level NULLS FIRST;
