-- Groups by their mean score, to the nearest tenth.
SELECT round(mean_score, 1) AS score, outcome = 'kept' AS kept, count(*) AS groups
FROM report_groups
WHERE mean_score IS NOT NULL
GROUP BY ALL
ORDER BY ALL;
