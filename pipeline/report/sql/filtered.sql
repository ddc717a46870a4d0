-- What the filter made of the groups that curation left. A dump's could never be kept.
SELECT outcome, count(*) AS groups
FROM report_groups
WHERE outcome <> 'removed' AND NOT dumped
GROUP BY outcome
ORDER BY groups DESC, outcome;
