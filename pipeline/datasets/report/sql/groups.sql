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
    NOT bool_or(removed) AND count(*) >= max(group_size) AS has_first_verdict,
    -- An imported dump holds only right answers, and states its pass rate.
    bool_and(source = 'imported' AND score_kind = 'binary' AND completion_tokens IS NULL) AS dumped,
    if(dumped, max(pass_rate), avg(score) FILTER (status = 'ok' AND score_kind <> 'relative'))
        AS mean_score,
    -- With screening, only the answers before any group could stop are an unbiased sample,
    -- and a finished group stands for those like it that were stopped.
    if(dumped, max(pass_rate), avg(score) FILTER (
        status = 'ok' AND score_kind <> 'relative' AND coalesce(sample_index < first, true)
    )) AS fair_score,
    if(bool_or(drop_reason = 'screened_out'), 0, 1 / min(inclusion_probability)) AS weight,
    -- Within a group, so that the task's difficulty does not pass for an effect of length.
    nullif(
        corr(reward, length) FILTER (
            status = 'ok' AND finish_reason IS DISTINCT FROM 'length'
            AND coalesce(stop_reason, 'done') = 'done'
        ),
        'NaN'
    ) AS length_correlation
FROM report_answers,
    (SELECT min(group_size) AS first FROM rollouts WHERE drop_reason = 'screened_out')
GROUP BY group_id;
