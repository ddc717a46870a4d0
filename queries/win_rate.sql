-- How often a judge prefers each evaluated policy to its opponent. A tie is half a win.
WITH duels AS (
    SELECT eval_set, version_start AS version, task_index, max(group_size) AS samples,
           min(created_at) FILTER (status = 'ok') AS began,
           count(*) FILTER (score > 0) AS won,
           count(*) FILTER (score = 0) AS tied,
           count(*) FILTER (score < 0) AS lost,
           (won + tied / 2) / (won + tied + lost) AS rate
    FROM evals
    WHERE score_kind = 'relative' AND opponent_policy_id IS NOT NULL
    GROUP BY eval_set, version_start, task_index
    HAVING bool_or(status = 'ok')
), policies AS (
    SELECT
        eval_set, version, min(began) AS began, count(*) AS tasks, avg(rate) AS p,
        sum(won)::BIGINT AS wins, sum(tied)::BIGINT AS ties, sum(lost)::BIGINT AS losses,
        -- The Wilson interval, over the effective number of tasks; 3.841459 is 1.96 squared.
        CASE WHEN max(samples) = 1 THEN tasks
             ELSE tasks * (tasks * p * (1 - p) + 1) / (tasks * var_pop(rate) + 1)
        END AS effective,
        3.841459 / effective AS spread,
        (p + spread / 2) / (1 + spread) AS centre,
        sqrt(spread * p * (1 - p) + spread * spread / 4) / (1 + spread) AS half
    FROM duels
    GROUP BY eval_set, version
)
SELECT
    version,
    tasks,
    wins,
    ties,
    losses,
    round(p, 4) AS win_rate,
    eval_set,
    round(centre - half, 4) AS low,
    round(centre + half, 4) AS high
FROM policies
ORDER BY began;
