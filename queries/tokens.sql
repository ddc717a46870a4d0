-- The policy's tokens that were kept, dropped or spent on evaluation, and those computed again.
WITH stale AS (
    SELECT DISTINCT text AS group_id FROM metrics WHERE stage = 'round' AND name = 'too_stale'
), by_reason AS (
    SELECT
        if(kept AND stale.group_id IS NULL, 'kept', 'dropped') AS outcome,
        if(outcome = 'dropped', coalesce(drop_reason, 'too_stale'), NULL) AS reason,
        sum(completion_tokens) AS tokens
    FROM rollouts LEFT JOIN stale USING (group_id)
    WHERE source = 'sampled'
    GROUP BY ALL
    UNION ALL
    SELECT 'dropped', 'invalid_output', sum(completion_tokens) FROM judgements WHERE role = 'policy'
    UNION ALL
    SELECT 'evaluation', NULL, sum(completion_tokens) FROM evals
), counted AS (
    SELECT
        sum(value) FILTER (name = 'computed_again') AS tokens,
        sum(value) FILTER (name = 'preemptions')::BIGINT AS preemptions,
        sum(value) FILTER (name = 'inexact_requests') AS inexact
    FROM metrics
    WHERE stage = 'engine'
), outcomes AS (
    SELECT outcome, sum(tokens) AS tokens, 'commonest reason: ' || arg_max(reason, tokens) AS note
    FROM by_reason
    GROUP BY outcome
    UNION ALL
    SELECT 'computed_again', tokens, CASE
        WHEN preemptions > 0
            THEN 'at least: vLLM does not count the tokens of its preemptions (' || preemptions || ')'
        WHEN preemptions IS NULL THEN 'at least: the server has no /metrics, and may have preempted'
        WHEN inexact > 0 THEN 'at least: the engine does not say what it had cached'
    END
    FROM counted
)
SELECT
    outcome,
    tokens::BIGINT AS tokens,
    round(tokens / nullif((SELECT sum(tokens) FROM by_reason), 0), 4) AS share_of_sampled,
    note
FROM outcomes
WHERE tokens IS NOT NULL
ORDER BY list_position(['kept', 'dropped', 'evaluation', 'computed_again'], outcome);
