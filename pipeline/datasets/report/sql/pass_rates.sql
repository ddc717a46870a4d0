-- Every pass rate in the report: the mean over groups of each group's mean score.
SELECT
    CASE WHEN grouping(round) = 0 THEN 'round' WHEN grouping(level) = 0 THEN 'level' ELSE 'all' END
        AS per,
    round,
    level,
    count(*) AS groups,
    avg(fair_score) AS pass_rate
FROM report_groups
WHERE fair_score IS NOT NULL
GROUP BY GROUPING SETS ((round), (level), ())
ORDER BY ALL;
