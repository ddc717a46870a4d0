-- The ladder's path: each stay at a level, in order.
WITH first_answers AS (
    -- With screening, only the answers before any group could stop are an unbiased sample.
    SELECT run_id, group_seq, avg(score) AS first_rate
    FROM rollouts
    WHERE sample_index < (SELECT min(group_size) FROM rollouts WHERE drop_reason = 'screened_out')
    GROUP BY ALL
), groups AS (
    SELECT
        run_id, group_seq, round, level, coalesce(first_rate, pass_rate) AS pass_rate,
        -- ladder_level is the level after a group, so a move's cause is the last group of a stay.
        lag(ladder_level, 1, level) OVER (PARTITION BY run_id ORDER BY group_seq) AS stay_level,
        ladder_level
    FROM rollouts LEFT JOIN first_answers USING (run_id, group_seq)
    WHERE sample_index = 0 AND ladder_level IS NOT NULL
), stays AS (
    SELECT
        *,
        row_number() OVER (PARTITION BY run_id ORDER BY group_seq)
        - row_number() OVER (PARTITION BY run_id, stay_level ORDER BY group_seq) AS stay
    FROM groups
)
SELECT
    stay_level AS level,
    min(round) AS first_round,
    max(round) AS last_round,
    min(group_seq) AS first_group,
    count(*) AS groups,
    round(avg(pass_rate) FILTER (level = stay_level), 4) AS pass_rate,
    nullif(arg_max(ladder_level, group_seq), stay_level) AS moved_to
FROM stays
GROUP BY run_id, stay_level, stay
ORDER BY run_id, first_group;
