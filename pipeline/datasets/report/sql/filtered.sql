-- What the filter made of the groups as sampled, where that is known. A dump's could never be kept.
SELECT outcome, count(*) AS groups
FROM report_groups
WHERE has_first_verdict AND NOT dumped
GROUP BY outcome
ORDER BY groups DESC, outcome;
