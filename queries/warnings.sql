-- What the run warned of, in which round, and the setting to change.
SELECT round, name AS warning, arg_max(text, created_at) AS message
FROM metrics
WHERE stage = 'warning'
GROUP BY ALL
ORDER BY round, warning;
