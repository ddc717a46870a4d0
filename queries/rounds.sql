-- Each round's sampling: groups, pass rate, mean reward, lengths and the commonest answer's share.
WITH latest AS (
    SELECT round, name, arg_max(value, created_at) AS value
    FROM metrics
    WHERE stage = 'generate'
    GROUP BY ALL
)
PIVOT latest
ON name IN (
    'groups', 'kept_groups', 'pass_rate', 'reward', 'mean_completion_tokens', 'cut_off_rate',
    'commonest_answer_share', 'seconds', 'reverse_kl'
)
USING first(value)
ORDER BY round;
