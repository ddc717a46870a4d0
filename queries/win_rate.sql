-- How often a judge prefers each evaluated policy to its opponent. A tie is half a win.
SELECT
    version_start AS version,
    count(*) AS tasks,
    count(*) FILTER (score > 0) AS wins,
    count(*) FILTER (score = 0) AS ties,
    count(*) FILTER (score < 0) AS losses,
    round((wins + ties / 2) / tasks, 4) AS win_rate,
    eval_set
FROM evals
WHERE status = 'ok' AND score_kind = 'relative' AND opponent_policy_id IS NOT NULL
GROUP BY eval_set, version_start
ORDER BY min(created_at);
