-- Each GPU's, CPU's or server's shares of sampling, training, loading and waiting.
WITH spent AS (
    SELECT
        split_part(text, ': ', 1) AS device,
        split_part(text, ': ', 2) AS roles,
        split_part(name, '/', 1) AS state,
        nullif(split_part(name, '/', 2), '') AS cause,
        sum(value) AS spent
    FROM metrics
    WHERE stage = 'time'
    GROUP BY ALL
)
SELECT
    device,
    roles,
    round(sum(spent), 1) AS seconds,
    round(sum(spent * (state = 'sampling')::INT) / sum(spent), 4) AS sampling,
    round(sum(spent * (state = 'training')::INT) / sum(spent), 4) AS training,
    round(sum(spent * (state = 'loading')::INT) / sum(spent), 4) AS loading,
    round(sum(spent * (state = 'waiting')::INT) / sum(spent), 4) AS waiting,
    arg_max(cause, spent) FILTER (state = 'waiting') AS mostly_waits_for,
    -- A part of `sampling`.
    round(sum(if(state = 'sampling' AND cause <> 'evaluation', spent, 0)) / sum(spent), 4)
        AS nearly_idle
FROM spent
GROUP BY device, roles
ORDER BY regexp_replace(device, '\d', '', 'g'), length(device), device, roles;
