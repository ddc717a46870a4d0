-- Why curation removed rows.
SELECT drop_reason AS reason, count(*) AS rows
FROM rollouts
WHERE removed
GROUP BY ALL
ORDER BY rows DESC, reason;
