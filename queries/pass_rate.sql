-- How often the model is right, by round and level.
WITH screening AS (
    -- Only the answers before any group could stop are an unbiased sample.
    SELECT min(group_size) AS first FROM rollouts WHERE drop_reason = 'screened_out'
), answers AS (
    SELECT
        round, level, group_id, kept, score,
        coalesce(sample_index < first, true) AS is_fair,
        -- An imported dump holds only right answers: each stands for 1 / pass_rate sampled ones.
        CASE WHEN source = 'imported' AND pass_rate > 0 THEN score / pass_rate ELSE 1 END AS sampled
    FROM rollouts, screening
    WHERE status = 'ok' AND source <> 'demonstration' AND score_kind IN ('binary', 'graded')
)
SELECT
    round,
    level,
    count(DISTINCT group_id) AS groups,
    count(*) AS rollouts,
    round(sum(score) FILTER (is_fair) / sum(sampled) FILTER (is_fair), 4) AS pass_rate,
    round(count(DISTINCT group_id) FILTER (kept) / count(DISTINCT group_id), 4) AS share_kept
FROM answers
GROUP BY ALL
ORDER BY ALL;
