-- One row for each group of the policy's own answers. Most figures are made from these.
CREATE TEMP TABLE report_groups AS
SELECT
    group_id,
    min(round) AS round,
    min(level) AS level,
    count(*) AS size,
    bool_or(score_kind = 'graded') AS graded,
    CASE
        WHEN bool_or(kept AND NOT removed) THEN 'kept'
        WHEN bool_and(removed) THEN 'removed'
        ELSE coalesce(max(drop_reason) FILTER (status = 'ok' AND NOT removed), 'error')
    END AS outcome,
    avg(score) FILTER (status = 'ok' AND score_kind <> 'relative') AS mean_score,
    -- Within a group, so that the task's difficulty does not pass for an effect of length.
    nullif(
        corr(reward, length) FILTER (status = 'ok' AND finish_reason IS DISTINCT FROM 'length'),
        'NaN'
    ) AS length_correlation
FROM report_answers
GROUP BY group_id;
