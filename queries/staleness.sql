-- Which policies sampled each round, and how many versions later it was trained on.
WITH trainer AS (
    SELECT round, max(version) - 1 AS trainer_version
    FROM metrics
    WHERE stage = 'train'
    GROUP BY round
), marked_later AS (
    SELECT text AS group_id FROM metrics WHERE stage = 'round' AND name = 'too_stale'
)
SELECT
    round,
    version_start AS sampler_version,
    trainer_version,
    trainer_version - version_start AS staleness,
    count(*) AS rollouts,
    count(*) FILTER (kept) AS kept,
    count(*) FILTER (
        drop_reason = 'too_stale' OR (kept AND group_id IN (FROM marked_later))
    ) AS too_stale
FROM rollouts LEFT JOIN trainer USING (round)
WHERE source = 'sampled'
GROUP BY ALL
ORDER BY round, sampler_version;
