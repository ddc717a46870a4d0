-- What became of each round's groups.
SELECT round, outcome, count(*) AS groups FROM report_groups GROUP BY ALL ORDER BY ALL;
