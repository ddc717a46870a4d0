-- Each tool's calls and errors, by round, for training and held out, with the commonest error.
WITH episodes AS NOT MATERIALIZED (
    SELECT *, if(eval_id IS NULL, 'train', 'eval') AS split,
           tools ->> '$[*].function.name' AS offered
    FROM (FROM rollouts UNION ALL BY NAME FROM evals)
    WHERE source <> 'demonstration' AND coalesce(eval_id, '') NOT LIKE '%-opponent'
), listed AS (
    SELECT
        split, round, offered,
        flatten([own.tool_calls FOR own IN messages IF own.tool_calls IS NOT NULL]) AS calls,
        [own FOR own IN messages
            IF tool_error_count > 0 AND own.role = 'tool' AND own.content LIKE 'Error:%'] AS errors,
        [own.tool_call_id FOR own IN errors] AS failed
    FROM episodes
    WHERE tool_call_count > 0
), calls AS (
    SELECT split, round, 1 AS calls, unnest([{
        -- A model can make up any number of names, so they share one row.
        tool: CASE WHEN own.function.name = '' THEN '(malformed)'
                   WHEN NOT list_contains(offered, own.function.name) THEN '(unknown)'
                   ELSE own.function.name END,
        error: errors[list_position(failed, own.id)].content
    } FOR own IN calls], recursive := true)
    FROM listed
    UNION ALL
    -- So that a tool which nothing called has a row.
    SELECT DISTINCT split, round, 0, unnest(offered), NULL FROM episodes
)
SELECT
    split,
    round,
    tool,
    sum(calls)::BIGINT AS calls,
    count(error) AS errors,
    round(count(error) / nullif(sum(calls), 0), 4) AS error_rate,
    -- Unlike mode, it does not hold every different text in memory.
    approx_top_k(error, 20)[1] AS commonest
FROM calls
GROUP BY split, round, tool
ORDER BY split DESC, round, errors DESC, tool;
