-- The trainer's measurements for each policy, averaged over its updates.
WITH latest AS (
    -- A training that was begun again with other settings replaces its earlier figures.
    FROM metrics
    WHERE stage = 'train' AND (step >= (
        SELECT max(value) FROM metrics AS whole
        WHERE whole.stage = 'train' AND whole.name = 'updates' AND whole.version = metrics.version
    )) IS NOT TRUE
    QUALIFY row_number() OVER (PARTITION BY version, step, name ORDER BY created_at DESC) = 1
)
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
    round(max(value) FILTER (name = 'seconds'), 1) AS seconds,
    avg(value) FILTER (name = 'reward') AS reward,
    avg(value) FILTER (name = 'reply_tokens') AS reply_tokens,
    avg(value) FILTER (name = 'staleness') AS staleness,
    avg(value) FILTER (name = 'kl') AS kl,
    avg(value) FILTER (name = 'pair_accuracy') AS pair_accuracy,
    avg(value) FILTER (name = 'reverse_kl') AS reverse_kl
FROM latest
GROUP BY version, round
ORDER BY version;
