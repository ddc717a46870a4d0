-- How many groups were kept, and why the others were dropped.
WITH groups AS (
    SELECT
        CASE
            WHEN bool_or(kept) THEN 'kept'
            ELSE coalesce(max(drop_reason) FILTER (status = 'ok'), 'error')
        END AS outcome,
        count(*) AS rollouts
    FROM rollouts
    WHERE source <> 'demonstration'
    GROUP BY group_id
)
SELECT
    outcome,
    count(*) AS groups,
    sum(rollouts)::BIGINT AS rollouts,
    round(count(*) / sum(count(*)) OVER (), 4) AS share
FROM groups
GROUP BY outcome
ORDER BY groups DESC, outcome;
