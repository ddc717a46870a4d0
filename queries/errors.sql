-- Rollouts that got no verdict, by cause.
SELECT status, count(*) AS rollouts, count(DISTINCT group_id) AS groups, mode(error) AS commonest
FROM (SELECT status, group_id, error FROM rollouts UNION ALL SELECT status, group_id, error FROM evals)
WHERE status <> 'ok'
GROUP BY status
ORDER BY rollouts DESC, status;
