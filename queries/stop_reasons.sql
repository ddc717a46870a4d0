-- Why episodes ended, by round, for training and held out, and how each kind scored.
WITH episodes AS (
    SELECT *, if(eval_id IS NULL, 'train', 'eval') AS split
    FROM (FROM rollouts UNION ALL BY NAME FROM evals)
    WHERE source <> 'demonstration' AND coalesce(eval_id, '') NOT LIKE '%-opponent'
)
SELECT
    split,
    round,
    stop_reason,
    count(*) AS episodes,
    round(count(*) / sum(count(*)) OVER (PARTITION BY split, round), 4) AS share,
    round(avg(turns), 2) AS mean_turns,
    round(avg(score), 4) AS mean_score
FROM episodes
GROUP BY split, round, stop_reason
ORDER BY split DESC, round, episodes DESC, stop_reason;
