-- Episodes' turns and tool calls, by round, for training and held out.
WITH episodes AS (
    SELECT *, if(eval_id IS NULL, 'train', 'eval') AS split
    FROM (FROM rollouts UNION ALL BY NAME FROM evals)
    WHERE status = 'ok' AND source <> 'demonstration' AND coalesce(eval_id, '') NOT LIKE '%-opponent'
)
SELECT
    split,
    round,
    count(*) AS episodes,
    round(avg(turns), 2) AS mean,
    quantile_disc(turns, 0.95) AS p95,
    max(turns) AS most,
    round(avg(turns) FILTER (correct), 2) AS mean_if_right,
    round(avg(turns) FILTER (NOT correct), 2) AS mean_if_wrong,
    round(avg(tool_call_count), 2) AS mean_tool_calls,
    round(count(*) FILTER (tool_call_count > 0) / count(*), 4) AS share_calling
FROM episodes
GROUP BY split, round
ORDER BY split DESC, round;
