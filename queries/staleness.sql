-- Which policies sampled each round, and how many versions later it was trained on. A rollout counts
-- for the policy that began it, and each token for the one that sampled it.
WITH trainer AS (
    SELECT round, max(version) - 1 AS trainer_version
    FROM metrics
    WHERE stage = 'train'
    GROUP BY round
), marked_later AS (
    SELECT text AS group_id FROM metrics WHERE stage = 'round' AND name = 'too_stale'
), limits AS (
    SELECT round, arg_max(value, created_at) AS oldest_version
    FROM metrics
    WHERE stage = 'round' AND name = 'oldest_version'
    GROUP BY round
), sampled AS (
    SELECT
        round, version_start, segments, kept,
        drop_reason = 'too_stale' OR (kept AND group_id IN (FROM marked_later)) AS too_stale
    FROM rollouts
    WHERE source = 'sampled'
), parts AS (
    SELECT round, version_start AS version, true AS is_rollout, 0 AS tokens, kept, too_stale
    FROM sampled
    UNION ALL
    SELECT round, segment.version, false, segment.length, kept, too_stale
    FROM (SELECT round, kept, too_stale, unnest(segments) AS segment FROM sampled)
    WHERE segment.origin = 'sampled'
)
SELECT
    round,
    version AS sampler_version,
    trainer_version,
    trainer_version - version AS staleness,
    count(*) FILTER (is_rollout) AS rollouts,
    count(*) FILTER (is_rollout AND kept) AS kept,
    count(*) FILTER (is_rollout AND too_stale) AS too_stale,
    sum(tokens)::BIGINT AS tokens,
    coalesce(sum(tokens) FILTER (too_stale OR (kept AND version < oldest_version)), 0)::BIGINT
        AS too_stale_tokens
FROM parts LEFT JOIN trainer USING (round) LEFT JOIN limits USING (round)
GROUP BY ALL
ORDER BY round, sampler_version;
