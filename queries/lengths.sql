-- How long the replies are, in sampled tokens, by round and level. An episode's count as one.
SELECT
    round,
    level,
    count(*) AS rollouts,
    round(avg(completion_tokens), 1) AS mean,
    median(completion_tokens) AS median,
    quantile_disc(completion_tokens, 0.95) AS p95,
    max(completion_tokens) AS longest,
    round(avg(completion_tokens) FILTER (correct), 1) AS mean_if_right,
    round(avg(completion_tokens) FILTER (NOT correct), 1) AS mean_if_wrong
FROM rollouts
WHERE completion_tokens IS NOT NULL
GROUP BY ALL
ORDER BY ALL;
