-- The trainer's measurements at each update.
WITH latest AS (
    -- A training that was begun again with other settings replaces its earlier figures.
    SELECT version, step, name, arg_max(value, created_at) AS value
    FROM metrics
    WHERE stage = 'train' AND step IS NOT NULL AND (step >= (
        SELECT max(value) FROM metrics AS whole
        WHERE whole.stage = 'train' AND whole.name = 'updates' AND whole.version = metrics.version
    )) IS NOT TRUE
    GROUP BY ALL
)
PIVOT latest
ON name IN (
    'loss', 'reward', 'entropy', 'grad_norm', 'learning_rate', 'clipped_share', 'capped_share',
    'logprob_gap', 'kl', 'pair_accuracy', 'pair_margin', 'reply_tokens', 'staleness', 'rollouts',
    'reverse_kl'
)
USING first(value)
ORDER BY version, step;
