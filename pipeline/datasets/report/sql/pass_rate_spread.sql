-- Groups by their mean score, in steps that the usual group can take, and at most 20 of them.
WITH scale AS (
    SELECT coalesce(least(20, mode(size)), 1) AS size FROM report_groups WHERE weight > 0
), steps AS (
    SELECT if(EXISTS (FROM report_groups WHERE graded), 10, size) AS steps FROM scale
)
SELECT round(mean_score * steps) / steps AS score, 1 / steps AS width, outcome = 'kept' AS kept,
       round(sum(weight))::BIGINT AS groups
FROM report_groups, steps
WHERE mean_score IS NOT NULL AND weight > 0
GROUP BY ALL
ORDER BY ALL;
