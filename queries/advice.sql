-- The one setting that would save the most time, and why. No row if none would save much.
WITH starts AS (
    SELECT created_at, text AS settings, lag(text) OVER (ORDER BY created_at) AS earlier
    FROM metrics
    WHERE stage = 'settings' AND json_valid(text)
), latest AS MATERIALIZED (
    -- What came before a resume changed one of these settings no longer counts.
    SELECT
        coalesce(max(created_at) FILTER (settings <> earlier), '-infinity') AS since,
        arg_max(settings, created_at) AS settings
    FROM starts
), spent AS MATERIALIZED (
    SELECT
        split_part(text, ': ', 1) AS device,
        string_split(split_part(text, ': ', 2), ', ') AS roles,
        split_part(name, '/', 1) AS state,
        split_part(name, '/', 2) AS cause,
        sum(value) AS seconds
    FROM metrics, latest
    WHERE stage = 'time' AND created_at >= since AND cause <> 'start'
    GROUP BY ALL
), shares AS MATERIALIZED (
    -- Of the time of all of a role's devices. A nearly idle one counts as half lost.
    SELECT *, if(state = 'sampling' AND cause <> 'evaluation', share / 2, share) AS lost
    FROM (
        SELECT *, seconds / sum(seconds) OVER (PARTITION BY role) AS share
        FROM (SELECT *, unnest(roles) AS role FROM spent)
    )
    WHERE (SELECT sum(seconds) / count(DISTINCT device) FROM spent) >= 30
), held_up AS MATERIALIZED (
    SELECT cause, sum(share) AS share, sum(lost) AS lost, round(100 * sum(share))::INT AS percent
    FROM shares
    WHERE role = 'policy' AND cause <> ''
    GROUP BY cause
), samplers AS MATERIALIZED (
    SELECT
        count(DISTINCT device) AS samplers,
        sum(if(state = 'sampling' AND cause <> 'evaluation', if(cause = '', share, lost), 0))
            AS sampling,
        sum(if(state = 'loading', share, 0)) AS loading,
        sum(if(cause IN ('training', 'last_replies'), lost, 0)) AS samplers_lose,
        round(100 * sum(if(cause IN ('training', 'last_replies'), share, 0)))::INT AS samplers_wait,
        bool_or('trainer' IN roles) AS shared,
        CASE WHEN bool_or(device LIKE '%server%') THEN 'policy.base_url'
             WHEN bool_or(device LIKE 'worker %') THEN 'ray.workers'
             WHEN bool_or((settings ->> '$.policy.engine') = 'embedded') THEN 'policy.engine'
             ELSE 'policy.server.gpus' END AS sampler_setting,
        bool_and(device LIKE 'GPU %') AS samples_on_own_gpus
    FROM shares, latest
    WHERE role = 'policy'
), trainers AS (
    SELECT
        count(DISTINCT device) AS trainers,
        sum(if(state = 'training', share, 0)) AS training,
        sum(if(state = 'waiting' AND cause = 'sampling', share, 0)) AS trainers_lose,
        bool_and(device LIKE '%GPU %') AS trains_on_gpus,
        bool_and(device LIKE 'GPU %') AS trains_on_own_gpus
    FROM shares
    WHERE role = 'trainer'
), sides AS MATERIALIZED (
    SELECT *, (settings ->> 'max_staleness')::INT AS max_staleness
    FROM samplers, trainers, latest, (
        SELECT
            count(DISTINCT version) FILTER (stage = 'train' AND name = 'algo') AS trainings,
            count(DISTINCT version) FILTER (stage = 'evaluate') AS evaluations
        FROM metrics
    )
), splits AS MATERIALIZED (
    -- As if each side's speed were in proportion to its GPUs.
    SELECT *, greatest(sampling, training) - greatest(
        sampling * samplers / to_sample, training * trainers / (samplers + trainers - to_sample)
    ) AS gain
    FROM (SELECT *, unnest(range(1, samplers + trainers)) AS to_sample FROM sides)
    WHERE NOT shared AND samples_on_own_gpus AND trains_on_own_gpus AND max_staleness > 0
        AND sampler_setting = 'policy.server.gpus'
), replies AS (
    SELECT
        *,
        finish_reason = 'length' AND (format_error IS NOT NULL OR drop_reason = 'cut_off') AS cut,
        drop_reason IN ('too_easy', 'too_hard', 'no_signal', 'screened_out')
            AND cut IS NOT TRUE AS alike
    FROM rollouts, latest
    WHERE source = 'sampled' AND created_at >= since
), tokens AS MATERIALIZED (
    SELECT
        sum(completion_tokens) FILTER (cut) / nullif(sum(completion_tokens), 0) AS cut_off,
        sum(completion_tokens) FILTER (alike) / nullif(sum(completion_tokens), 0) AS dropped,
        sum(completion_tokens) FILTER (drop_reason = 'too_stale')
            / nullif(sum(completion_tokens), 0) AS stale,
        avg((pass_rate > 0.5)::INT) FILTER (alike) AS too_easy,
        min(level) = max(level) AS has_one_level,
        bool_and(score_kind = 'binary') AND max(group_size) > 2
            AND NOT bool_or(inclusion_probability < 1 OR drop_reason IS NOT DISTINCT FROM 'screened_out')
            AS may_screen,
        max(group_size) AS group_size,
        coalesce((SELECT sampling FROM samplers), 1) AS sampling
    FROM replies
    HAVING count(*) FILTER (sample_index = 0) >= 20
), remedies(setting, change, reason, gain) AS (
    -- `gain` is a rough share of the run's time, good only for ranking.
    SELECT
        'max_staleness',
        format('Raise it to {}.', max_staleness + 1),
        format('Sampling waits for a round''s last replies{} {}% of the time.',
               if(shared, '', ' or for the trainer'), samplers_wait),
        if(shared, samplers_lose, least(samplers_lose, trainers_lose))
    FROM sides
    WHERE trainings > 1
    UNION ALL
    SELECT
        if(to_sample > samplers, 'policy.server.gpus', 'train.devices'),
        format('Give {} of the {} GPUs to sampling, and {} to training.',
               to_sample, samplers + trainers, samplers + trainers - to_sample),
        format('The samplers are busy {:.0f}% of the time, and the trainer {:.0f}%.',
               100 * sampling, 100 * training),
        gain
    FROM splits
    UNION ALL
    SELECT
        CASE WHEN sampling > training THEN sampler_setting
             WHEN trains_on_gpus THEN 'train.devices' ELSE 'train.device' END,
        CASE WHEN sampling > training AND sampler_setting = 'policy.engine' THEN 'Sample with vllm.'
             WHEN sampling > training THEN 'Give sampling more GPUs or servers.'
             WHEN trains_on_gpus THEN 'Give training more GPUs.' ELSE 'Train on a GPU.' END,
        format('The samplers are busy {:.0f}% of the time, and the trainer {:.0f}%.',
               100 * sampling, 100 * training),
        -- Halved, as it takes more hardware, where the others cost nothing.
        least(abs(sampling - training), greatest(sampling, training) / 2) / 2
    FROM sides
    WHERE NOT shared AND trainings > 1 AND max_staleness > 0
        AND NOT EXISTS (FROM splits WHERE gain >= 0.15)
    UNION ALL
    SELECT
        if((settings ->> 'keep') IS NULL, 'groups', 'keep'),
        'Raise it, and run fewer rounds.',
        format('Loading weights between rounds takes {:.0f}% of the time.', 100 * loading),
        loading / 2
    FROM sides
    WHERE trainings > 1
    UNION ALL
    SELECT
        'evaluation.every',
        format('Raise it from {}.', settings ->> 'evaluation.every'),
        format('The {} evaluations take {}% of the time.', evaluations, percent),
        share * (evaluations - 2) / evaluations  -- the first and the last stay
    FROM held_up, sides
    WHERE cause = 'evaluation' AND evaluations > 2
    UNION ALL
    SELECT
        cause || CASE WHEN is_embedded THEN '.engine'
                      WHEN is_remote THEN '.concurrency' ELSE '.server.gpus' END,
        CASE WHEN is_embedded THEN 'Serve it with vllm or an API, or choose a smaller model.'
             WHEN is_remote THEN 'Raise it, or add a server.' ELSE 'Give it more GPUs.' END,
        format('Sampling waits for the {} {}% of the time.', replace(cause, '_', ' '), percent),
        lost
    FROM held_up JOIN (
        SELECT
            role AS cause,
            bool_or(device LIKE '%server%') AS is_remote,
            bool_or((settings ->> ('$.' || role || '.engine')) = 'embedded') AS is_embedded
        FROM shares, latest
        WHERE role NOT IN ('policy', 'trainer')
        GROUP BY role
    ) USING (cause)
    UNION ALL
    SELECT setting, change, format('Sampling waits for {} {}% of the time.', what, percent), lost
    FROM held_up JOIN (
        VALUES
            ('scoring', 'the scorer', 'ray',
             'Score on more machines with it, or make the reward function faster.'),
            ('environment', 'tools and the environment', 'policy.concurrency',
             'Raise it, so that more episodes run at once, or make their steps faster.'),
            ('disk', 'the disk', '--out',
             'Put the run on a local disk, and copy it elsewhere with --mirror.'),
            ('rate_limit', 'a rate limit', (SELECT settings ->> 'rate_limit' FROM latest),
             'Raise it, if the provider allows more.')
    ) AS causes(cause, what, setting, change) USING (cause)
    WHERE setting IS NOT NULL
    UNION ALL
    SELECT
        'sampling.max_tokens',
        'Raise it, unless the replies loop.',
        format('{:.0f}% of the tokens are in replies that were cut off before their answer.',
               100 * cut_off),
        cut_off * sampling * 2 / 3
    FROM tokens
    UNION ALL
    SELECT
        'max_staleness',
        'Raise it.',
        format('{:.0f}% of the tokens were dropped as too stale.', 100 * stale),
        stale * sampling
    FROM tokens
    UNION ALL
    SELECT
        CASE WHEN group_size < 2 THEN 'sampling.group_size'
             WHEN is_one_sided AND has_one_level THEN 'curriculum.level'
             WHEN is_one_sided AND dropped > 0.9 THEN 'env.tasks'  -- screening would find none
             WHEN may_screen THEN 'screen.enabled'
             WHEN is_one_sided AND has_one_level IS NULL THEN 'env.tasks' END AS setting,
        CASE setting
            WHEN 'sampling.group_size' THEN 'Raise it, as one reply has nothing to be compared with.'
            WHEN 'screen.enabled' THEN 'Set it, to stop such groups after their first replies.'
            WHEN 'env.tasks' THEN if(too_easy > 0.5, 'Give harder tasks.', 'Give easier tasks.')
            ELSE if(too_easy > 0.5, 'Raise it, or give harder tasks.', 'Lower it, or give easier tasks.')
        END,
        format('{:.0f}% of the tokens were dropped with groups that {}.', 100 * dropped, CASE
            WHEN NOT is_one_sided OR group_size < 2 THEN 'teach nothing'
            WHEN too_easy > 0.5 THEN 'were too easy' ELSE 'were too hard' END),
        dropped * sampling * 2 / 3
    FROM (SELECT *, coalesce(too_easy NOT BETWEEN 0.2 AND 0.8, false) AS is_one_sided FROM tokens)
    WHERE dropped > 0.5 AND setting IS NOT NULL
)
SELECT setting, change, reason
FROM remedies
WHERE gain >= 0.15
ORDER BY gain DESC, setting
LIMIT 1;
