-- The trainer's measurements for each policy, averaged over its updates.
SELECT
    version,
    round,
    max(text) FILTER (name = 'algo') AS algo,
    count(DISTINCT step) AS updates,
    sum(value) FILTER (name = 'rollouts')::BIGINT AS rollouts,
    avg(value) FILTER (name = 'loss') AS loss,
    avg(value) FILTER (name = 'entropy') AS entropy,
    avg(value) FILTER (name = 'grad_norm') AS grad_norm,
    avg(value) FILTER (name = 'clipped_share') AS clipped_share,
    avg(value) FILTER (name = 'capped_share') AS capped_share,
    avg(value) FILTER (name = 'logprob_gap') AS logprob_gap,
    round(max(value) FILTER (name = 'seconds'), 1) AS seconds
FROM metrics
WHERE stage = 'train'
GROUP BY version, round
ORDER BY version;
