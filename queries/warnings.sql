-- What the run warned of: collapsed answers, no kept group, a sampler that is another model.
SELECT round, name AS warning, arg_max(text, created_at) AS message
FROM metrics
WHERE stage = 'warning'
GROUP BY ALL
ORDER BY round, warning;
