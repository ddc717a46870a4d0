-- How often the model is right, by round and level.
SELECT
    round,
    level,
    count(DISTINCT group_id) AS groups,
    count(*) AS rollouts,
    -- An imported dump holds only right answers: each stands for 1 / pass_rate sampled ones.
    round(sum(score) / sum(
        CASE WHEN source = 'imported' AND rollouts.pass_rate > 0
        THEN score / rollouts.pass_rate ELSE 1 END
    ), 4) AS pass_rate,
    round(count(DISTINCT group_id) FILTER (kept) / count(DISTINCT group_id), 4) AS share_kept
FROM rollouts
WHERE status = 'ok' AND source <> 'demonstration' AND score_kind <> 'relative'
GROUP BY ALL
ORDER BY ALL;
