-- The tokens, dollars and hours that the run has spent, with every model that it asks.
SELECT
    max(value) FILTER (name = 'tokens')::BIGINT AS tokens,
    round(max(value) FILTER (name = 'dollars'), 6) AS dollars,
    round(max(value) FILTER (name = 'hours'), 10) AS hours
FROM metrics
WHERE stage = 'spending'
GROUP BY run_id
ORDER BY run_id;
