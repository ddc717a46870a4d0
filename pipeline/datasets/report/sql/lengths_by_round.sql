-- How the replies' length moves.
SELECT round, avg(length) AS mean, quantile_disc(length, 0.95) AS p95
FROM report_replies
WHERE length IS NOT NULL
GROUP BY round
ORDER BY round;
