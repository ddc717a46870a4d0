-- For each outcome, its number of groups and the first of them in a seeded order.
WITH candidates AS (
    SELECT false AS held_out, group_id, if(is_removed, 'removed', outcome) AS outcome
    FROM report_groups
    JOIN (SELECT group_id, bool_and(removed) AS is_removed FROM stored GROUP BY ALL) USING (group_id)
    UNION ALL
    SELECT DISTINCT false, group_id, 'demonstration' FROM stored WHERE source = 'demonstration'
    UNION ALL
    SELECT true, group_id,
           CASE WHEN NOT bool_or(status = 'ok') THEN 'held out, error'
                WHEN bool_and(correct) THEN 'held out, right'
                WHEN NOT bool_or(correct) THEN 'held out, wrong'
                ELSE 'held out' END
    FROM evals
    WHERE eval_id NOT LIKE '%-opponent'
    GROUP BY group_id
)
SELECT held_out, outcome, count(*) AS groups,
       min_by(group_id, md5($seed || group_id), $limit) AS group_ids
FROM candidates
GROUP BY held_out, outcome
ORDER BY held_out, outcome <> 'kept', groups DESC, outcome;
