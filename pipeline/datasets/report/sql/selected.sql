-- The rows that curation left. Where a judge scored, they pass as they do for SFT.
SELECT
    count(DISTINCT prompt_hash) AS tasks,
    count(*) FILTER (coalesce(correct, if(score_kind = 'relative', score > 0, score >= 0.5), status = 'ok')) AS passed,
    count(*) FILTER (kept) AS kept
FROM stored
WHERE NOT removed;
